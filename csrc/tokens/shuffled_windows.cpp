// Rows of shuffled documents. A row is a range of its epoch (order/tracks.h), which lies in a lane
// (order/strips.h), which gives its documents (tokens/lanes.h).
#include "tokens/rows.h"

namespace torchshards {
namespace {

class ShuffledWindows final : public Rows {
 public:
  ShuffledWindows(std::shared_ptr<const Corpus> corpus, RowShape shape, uint32_t strip_tokens)
      : Rows(std::move(corpus), shape),
        strips_(std::max<uint64_t>(1, corpus_->num_tokens()), strip_tokens),
        whole_epoch_(corpus_->num_tokens(), Tracks::kMostBits, shape.length),
        has_few_lanes_(strips_.num_lanes() <= 1 << Tracks::kMostBits) {
    require(corpus_->has_index() || corpus_->separator(), "document boundaries are not known");
    size_ = whole_epoch_.end_row();
    num_tokens_ = size_ * shape.length;
    max_parts_ = shape.length;
  }

  void start_finding(RowFinder& finder, const Draw& draw) const override {
    for_each_lane(draw, [&](const LaneId& id, uint32_t slot, Range range) {
      if (const Lane* kept = finder.lanes.find(id, slot)) {
        prefetch(kept);
        finder.row_starts.emplace_back(kept, range.start);
      }
    });
  }

  NextToken locate(RowFinder& finder, const Draw& draw,
                   std::vector<RowPart>& parts) const override {
    for_each_lane(draw, [&](const LaneId& id, uint32_t slot, Range range) {
      add_parts(*lane(finder, id, slot, /*may_make=*/true), range, parts);
    });
    // The last part has one token too many, which is the row's last target.
    Range& last = parts.back().tokens;
    --last.count;
    const NextToken next{last.end(), /*starts_document=*/last.count == 0};
    if (last.count == 0) parts.pop_back();
    return next;
  }

  // A lane with no index cannot be made without its tokens, so all of those are named. They are for
  // chunks too, since making the lane would wait for its part of the index.
  NextToken outline(RowFinder& finder, const Draw& draw,
                    std::vector<RowPart>& parts) const override {
    const bool is_for_chunks = finder.reader.advice().is_for_chunks;
    std::set<LaneId>& named = is_for_chunks ? finder.chunked_lanes : finder.outlined_lanes;
    for_each_lane(draw, [&](const LaneId& id, uint32_t slot, Range range) {
      const Lane* found =
          is_for_chunks ? nullptr : lane(finder, id, slot, /*may_make=*/corpus_->has_index());
      if (found) return add_parts(*found, range, parts);
      if (!named.insert(id).second) return;
      for (const Range strip : strips_.of_lane(id.key, id.number)) {
        for_each_unwrapped(*corpus_, strip, [&](Range whole) {
          parts.push_back({whole, true});
          corpus_->advise_index_at(finder.reader, whole.start);
          corpus_->advise_index_at(finder.reader, whole.end() - 1);
        });
      }
    });
    return {};
  }

  void find_rows_holding(Reader& reader, DocumentPlace document, uint64_t key, const Tracks* tracks,
                         std::vector<uint64_t>& rows) const override {
    const uint64_t tokens = corpus_->num_tokens();
    if (!tracks) tracks = &whole_epoch_;
    for (uint64_t at = document.tokens.start; at < document.tokens.end();) {
      const uint64_t number = strips_.lane_of(key, at);
      const Range in_lane = Lane(reader, *corpus_, strips_, key, number).place_of(at);
      const uint64_t in_lanes = number * strips_.lane_tokens() + in_lane.start;
      const Range in_epoch{(in_lanes + tokens - strips_.first_token(key)) % tokens,
                           std::min(in_lane.count, document.tokens.end() - at)};
      for_each_unwrapped(*corpus_, in_epoch,
                         [&](Range part) { tracks->find_rows_holding(part, rows); });
      at += in_epoch.count;
    }
  }

  Blocks blocks(const Poll&) const override {
    throw std::invalid_argument("rows of shuffled documents have no fixed place in the files");
  }

 private:
  // Calls visit(lane, slot, range within the lane) for the row and the one token after it.
  template <class Visit>
  void for_each_lane(const Draw& draw, Visit&& visit) const {
    const Tracks& tracks = draw.tracks ? *draw.tracks : whole_epoch_;
    const uint64_t tokens = corpus_->num_tokens(), lane_tokens = strips_.lane_tokens();
    require(tracks.tokens() == tokens && tracks.length() == shape_.length,
            "the order is of other rows");
    const uint64_t first_token = strips_.first_token(draw.key);
    tracks.for_each_range(draw.row, [&](Range range, bool is_last) {
      uint64_t position = first_token + range.start;
      for (uint64_t left = range.count + is_last; left > 0;) {
        if (position >= tokens) position -= tokens;
        const uint64_t number = position / lane_tokens, start = position % lane_tokens;
        const uint64_t count = std::min({left, lane_tokens - start, tokens - position});
        // With few lanes, many tracks share each. Otherwise each track has lanes of its own.
        const auto slot =
            has_few_lanes_ ? static_cast<uint32_t>(number) : tracks.track_of(draw.row);
        visit(LaneId{draw.source, draw.key, number}, slot, Range{start, count});
        position += count;
        left -= count;
      }
    });
  }

  const Lane* lane(RowFinder& finder, const LaneId& id, uint32_t slot, bool may_make) const {
    if (const Lane* kept = finder.lanes.find(id, slot)) return kept;
    if (!may_make) return finder.lanes.add(id, slot, nullptr);
    return finder.lanes.add(
        id, slot, [&] { return Lane(finder.reader, *corpus_, strips_, id.key, id.number); });
  }

  static void add_parts(const Lane& lane, Range range, std::vector<RowPart>& parts) {
    lane.for_each_part(range, [&](Range tokens) {
      RowPart& part = parts.emplace_back();
      part.tokens.start = tokens.start, part.tokens.count = tokens.count;
      part.starts_document = true;
    });
  }

  const Strips strips_;
  const Tracks whole_epoch_;
  const bool has_few_lanes_;
};

}  // namespace

std::shared_ptr<Rows> make_shuffled_windows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                            uint32_t strip_tokens) {
  return std::make_shared<ShuffledWindows>(std::move(corpus), shape, strip_tokens);
}

}  // namespace torchshards
