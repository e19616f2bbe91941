#include "tokens/stager.h"

#include "tokens/expand_cpu.h"

namespace torchshards {
namespace {

// Rows are copied and expanded in groups that stay in the nearest cache.
constexpr size_t kGroupTokens = 2048;

}  // namespace

Stager::Stager(const TokenSpec& spec, int mapping_bits)
    : spec_(spec),
      needs_boundaries_(spec.needs_boundaries()),
      needs_targets_(spec.needs_targets()),
      needs_flags_(spec.needs_flags()),
      only_input_ids_(!needs_boundaries_ && spec.fields[kInputIds] &&
                      std::count(spec.fields.begin(), spec.fields.end(), true) == 1),
      finder_{Reader(mapping_bits), KeptLanes(spec.lanes)} {}

Batch Stager::stage(const Draws& draws, void* tokens, const Outputs* out) {
  const Sources& sources = *spec_.sources;
  rows_.clear();
  spans_.clear();
  segment_starts_.clear();
  staged_tokens_ = 0;
  filled_ = documents_ = 0;

  reader().refresh();
  const int32_t width = width_ = locate(draws);
  if (!spec_.exclusions.empty()) mark_excluded(draws);
  if (needs_flags_) find_flags(width);
  find_extents(draws);
  Batch batch{tokens,
              nullptr,
              nullptr,
              nullptr,
              static_cast<int32_t>(sources.token_bytes),
              static_cast<int32_t>(spec_.batch_size),
              width,
              0,
              needs_flags_ ? flags_.words().data() : nullptr};
  const auto first_extent_of = [&](size_t row) {
    row = std::min(row, located_.size());
    return row ? located_[row - 1].end_extent : 0;
  };
  const size_t group = std::max<size_t>(1, kGroupTokens / width);
  // Full rows with only input_ids need no tables and no narrow copy.
  const bool needs_tables = !out || !only_input_ids_ || !rows_are_full_;
  const bool needs_narrow = !out || needs_boundaries_ || out->get(kTargets) || out->get(kLabels);
  uint8_t* const bytes = static_cast<uint8_t*>(tokens);
  for (size_t first = 0; first < spec_.batch_size; first += group) {
    const size_t end = std::min<size_t>(first + group, spec_.batch_size);
    if (first == 0) {
      gatherer_.prefetcher(0, first_extent_of(end)).finish();
      flags_.prefetcher(end).finish();
    }
    if (out) staged_tokens_ = 0;
    CachePrefetcher prefetcher =
        gatherer_.prefetcher(first_extent_of(end), first_extent_of(end + group));
    gatherer_.copy(reader(), first_extent_of(first), first_extent_of(end),
                   {needs_narrow ? bytes + staged_tokens_ * sources.token_bytes : nullptr,
                    sources.token_bytes, out ? out->get(kInputIds) : nullptr, size_t(width)},
                   prefetcher);
    prefetcher.finish();
    if (!needs_tables) continue;
    const size_t first_span = spans_.size();
    for (size_t number = first; number < end; ++number) add_row(draws, number, width, bytes);
    spans_.push_back({kNoToken, kNoToken, filled_, 0, -1, 0});  // a sentinel until the next group
    batch.spans = spans_.data();
    flags_.read(reader(), end);
    prefetcher = flags_.prefetcher(end + group);
    if (out) expand_spans(batch, *out, first_span, spans_.size() - 1, prefetcher);
    prefetcher.finish();
    if (end < spec_.batch_size) spans_.pop_back();
  }
  reader().end_borrows();
  if (!needs_tables) return batch;
  rows_.push_back({-1, -1, 0, 0, static_cast<int32_t>(spans_.size() - 1)});
  segment_starts_.push_back(filled_);
  if (spec_.max_segments && spec_.fields[kCuSeqlens]) add_empty_segments();
  batch.rows = rows_.data();
  batch.segment_starts = segment_starts_.data();
  batch.num_segments = static_cast<int32_t>(segment_starts_.size() - 1);
  if (out) expand_rows(batch, *out);
  return batch;
}

inline void Stager::add_row(const Draws& draws, size_t number, int32_t width,
                            const uint8_t* tokens) {
  const Sources& sources = *spec_.sources;
  const int32_t row_end = filled_ + width;
  const auto first_span = static_cast<int32_t>(spans_.size());
  if (number >= located_.size()) {
    rows_.push_back({-1, -1, 0, 0, first_span});
    return pad_to(row_end, sources.rows[0]->shape().pad_id);
  }
  const Located& row = located_[number];
  const RowShape& shape = row.rows->shape();
  const uint64_t id = draws.rows[number];
  const uint32_t source = draws.sources[number];
  const uint32_t length = row.length - row.excluded;
  const uint32_t prompt =
      shape.prompt.longest ? shape.prompt.length(draws.keys[number], id, row.length) : 0;
  rows_.push_back({static_cast<int64_t>(id), static_cast<int32_t>(source),
                   static_cast<int32_t>(length), static_cast<int32_t>(std::min(prompt, length)),
                   first_span});
  unscored_until_ = filled_ + static_cast<int32_t>(shape.prompt.masked ? prompt : 0);
  add_parts(row, sources.token_starts[source], tokens);
  pad_to(row_end, shape.pad_id);
}

// Finds every row's parts, and returns the width of the batch.
int32_t Stager::locate(const Draws& draws) {
  const Sources& sources = *spec_.sources;
  require(draws.rows.size() <= spec_.batch_size, "more rows than the batch holds");
  parts_.clear();
  located_.clear();
  uint64_t longest = 1;
  rows_are_full_ = draws.rows.size() == spec_.batch_size;
  finder_.row_starts.clear();
  for (size_t number = 0; number < draws.rows.size(); ++number) {
    const Rows& rows = *sources.rows.at(draws.sources[number]);
    if (draws.rows[number] >= rows.size()) throw std::out_of_range("row number out of range");
    require(rows.shape().length == sources.length, "rows must be of one length");
    if (draws[number].tracks) rows.start_finding(finder_, draws[number]);
  }
  finder_.prefetch_row_starts();
  for (size_t number = 0; number < draws.rows.size(); ++number) {
    const Rows& rows = *sources.rows[draws.sources[number]];
    const size_t first = parts_.size();
    const NextToken next = rows.locate(finder_, draws[number], parts_);
    uint64_t length = 0, padding = 0;
    for (size_t i = first; i < parts_.size(); ++i) {
      rows.corpus().prefetch_runs(parts_[i].tokens.start, /*first_round=*/true);
      length += parts_[i].tokens.count;
      padding += parts_[i].padding;
    }
    if (length + padding > sources.length) {
      throw DataError("The document index changed while in use. Open the corpus again.");
    }
    longest = std::max(longest, length + padding);
    rows_are_full_ = rows_are_full_ && length == sources.length;
    Located& row = located_.emplace_back();
    row.rows = &rows, row.first_part = first, row.end_part = parts_.size();
    row.length = static_cast<uint32_t>(length), row.excluded = 0;
    // Without targets the extra token would only cost another page from the disk.
    row.next = needs_targets_ ? next : NextToken{};
  }
  const size_t multiple = spec_.trim ? sources.trim_to_multiple : sources.length;
  return static_cast<int32_t>(std::min<size_t>(round_up(longest, multiple), sources.length));
}

// Divides the rows' parts at the edges of excluded documents.
void Stager::mark_excluded(const Draws& draws) {
  std::swap(parts_, unmarked_parts_);
  parts_.clear();
  for (const bool first_round : {true, false}) {
    for (size_t number = 0; number < located_.size(); ++number) {
      const Located& row = located_[number];
      const Exclusions* exclusions = spec_.exclusions[draws.sources[number]].get();
      if (!exclusions || row.rows->corpus().selection()) continue;
      for (size_t i = row.first_part; i < row.end_part; ++i) {
        exclusions->prefetch_edges(unmarked_parts_[i].tokens.start, first_round);
      }
    }
  }
  for (size_t number = 0; number < located_.size(); ++number) {
    Located& row = located_[number];
    const Corpus& corpus = row.rows->corpus();
    const Exclusions* exclusions = spec_.exclusions[draws.sources[number]].get();
    const size_t first = parts_.size();
    for (size_t i = row.first_part; i < row.end_part; ++i) {
      const RowPart& whole = unmarked_parts_[i];
      if (!exclusions) {
        parts_.push_back(whole);
        continue;
      }
      uint64_t at = whole.tokens.start;
      corpus.for_each_stored(whole.tokens, [&](Range stored) {
        exclusions->for_each_part(stored, [&](uint64_t count, bool is_excluded) {
          RowPart& part = parts_.emplace_back();
          part.tokens.start = at, part.tokens.count = count, part.is_excluded = is_excluded;
          part.starts_document = whole.starts_document || at > whole.tokens.start;
          row.excluded += is_excluded ? static_cast<uint32_t>(count) : 0;
          at += count;
        });
      });
      parts_.back().padding = whole.padding;
    }
    row.first_part = first, row.end_part = parts_.size();
    rows_are_full_ = rows_are_full_ && row.excluded == 0;
    if (exclusions && row.next &&
        (parts_.back().is_excluded ||
         exclusions->holds(corpus.stored_position(row.next.position)))) {
      row.next = {};
    }
  }
}

void Stager::find_flags(int32_t width) {
  flags_.reset(spec_.batch_size, width);
  for (size_t number = 0; number < located_.size(); ++number) {
    const Located& row = located_[number];
    const Corpus& corpus = row.rows->corpus();
    if (!corpus.has_loss_masks()) continue;
    uint64_t column = 0;
    for (size_t i = row.first_part; i < row.end_part; ++i) {
      const Range tokens = parts_[i].tokens;
      const bool with_next = row.next && i + 1 == row.end_part;
      const bool next_follows = with_next && row.next.position == tokens.end();
      flags_.add(reader(), corpus, {tokens.start, tokens.count + next_follows}, number, column);
      column += tokens.count + parts_[i].padding;
      if (with_next && !next_follows) {
        flags_.add(reader(), corpus, {row.next.position, 1}, number, column);
      }
    }
  }
  // A missing piece may need the room in the cache that pieces of tokens are about to borrow.
  if (!flags_.all_mapped()) flags_.read(reader(), spec_.batch_size);
}

void Stager::find_extents(const Draws& draws) {
  gatherer_.clear();
  for (size_t number = 0; spec_.sources->has_listed_runs && number < located_.size(); ++number) {
    const Located& row = located_[number];
    for (size_t i = row.first_part; i < row.end_part; ++i) {
      row.rows->corpus().prefetch_runs(parts_[i].tokens.start, /*first_round=*/false);
    }
  }
  for (uint32_t number = 0; number < located_.size(); ++number) {
    Located& row = located_[number];
    const uint32_t largest_id = spec_.sources->largest_ids[draws.sources[number]];
    const Corpus& corpus = row.rows->corpus();
    uint32_t column = 0;
    for (size_t i = row.first_part; i < row.end_part && !spec_.resident; ++i) {
      const Range tokens{parts_[i].tokens.start, parts_[i].tokens.count};
      const bool with_next = row.next && i + 1 == row.end_part;
      const bool next_follows = with_next && row.next.position == tokens.end();
      if (!parts_[i].is_excluded) {
        gatherer_.add(reader(), corpus, largest_id, tokens, next_follows, number, column);
      }
      column += static_cast<uint32_t>(tokens.count) + parts_[i].padding;
      if (with_next && !next_follows) {
        gatherer_.add(reader(), corpus, largest_id, {row.next.position, 0}, true, number, column);
      }
    }
    row.end_extent = gatherer_.size();
  }
}

inline void Stager::add_parts(const Located& row, uint64_t resident_start, const uint8_t* tokens) {
  const Corpus& corpus = row.rows->corpus();
  const uint32_t token_bytes = spec_.sources->token_bytes;
  const bool finds_documents = needs_boundaries_ && row.rows->parts_span_documents();
  const size_t first_span = spans_.size();
  int64_t row_next = kNoToken;

  for (size_t number = row.first_part; number < row.end_part; ++number) {
    const RowPart& part = parts_[number];
    if (part.is_excluded) {
      const int32_t end = filled_ + static_cast<int32_t>(part.tokens.count);
      // A truncated document has two parts. It stays one segment, or max_segments might not hold.
      if (!part.starts_document && number > row.first_part && parts_[number - 1].is_excluded) {
        filled_ = end;
      } else {
        pad_to(end, row.rows->shape().pad_id);
      }
      pad_segment(part.padding, row.rows->shape().pad_id);
      continue;
    }
    const bool with_next = row.next && number + 1 == row.end_part;
    const Range read{part.tokens.start, part.tokens.count + with_next};
    const uint64_t source = spec_.resident ? resident_start + read.start : staged_tokens_;
    const uint8_t* copied = spec_.resident ? nullptr : tokens + source * token_bytes;
    if (!spec_.resident) staged_tokens_ += read.count;

    uint64_t start = read.start;
    bool next_is_foreign = false;
    const auto end_span_at = [&](uint64_t position) {
      add_span(static_cast<int64_t>(source + (start - read.start)), position - start,
               part.starts_document || start > read.start);
      start = position;
    };
    if (finds_documents) {
      document_starts_.clear();
      corpus.find_document_starts(reader(), read, copied, token_bytes, document_starts_);
      for (const uint64_t position : document_starts_) end_span_at(position);
      next_is_foreign = start == part.tokens.end();
    }
    if (!next_is_foreign) end_span_at(part.tokens.end());
    if (with_next && !((next_is_foreign || row.next.starts_document) && spec_.mask_boundaries)) {
      row_next = static_cast<int64_t>(spec_.resident ? resident_start + row.next.position
                                                     : source + part.tokens.count);
    }
    if (part.padding) pad_segment(part.padding, row.rows->shape().pad_id);
  }

  // A span's last target is the next span's first label.
  for (size_t number = spans_.size(); number-- > first_span;) {
    Span& span = spans_[number];
    if (span.source != kNoToken) span.next = row_next;
    row_next = span.unscored ? kNoToken : span.source;
  }
}

inline void Stager::add_span(int64_t source, uint64_t length, bool starts_document) {
  if (starts_document) {
    segment_starts_.push_back(filled_);
    ++documents_;
  }
  const int32_t at_boundary = starts_document && spec_.mask_boundaries;
  const int32_t unscored =
      std::clamp(unscored_until_ - filled_, at_boundary, static_cast<int32_t>(length));
  spans_.push_back(
      {source, kNoToken, filled_, filled_ - segment_starts_.back(), documents_ - 1, unscored});
  filled_ += static_cast<int32_t>(length);
}

// Padding is a segment of its own: attention kernels need cu_seqlens to cover every element.
inline void Stager::pad_to(int32_t end, int64_t pad_id) {
  if (filled_ == end) return;
  segment_starts_.push_back(filled_);
  spans_.push_back({kNoToken, pad_id, filled_, 0, -1, 0});
  filled_ = end;
}

// Ends the present segment with `count` more elements of padding, which may be none.
inline void Stager::pad_segment(uint32_t count, int64_t pad_id) {
  if (count) spans_.push_back({kNoToken, pad_id, filled_, filled_ - segment_starts_.back(), -1, 0});
  filled_ += static_cast<int32_t>(count);
  unscored_until_ = std::max(unscored_until_, filled_ + 1);  // Padding predicts nothing.
}

// The segments that are added are empty, which attention kernels pass over.
void Stager::add_empty_segments() {
  const size_t segments = segment_starts_.size() - 1;
  if (segments > spec_.max_segments) {
    throw DataError(
        "The next batch has " + std::to_string(segments) +
        " segments, which is more than max_segments=" + std::to_string(spec_.max_segments) +
        ". A segment is a document's part of a row, or a row's padding. Raise "
        "max_segments and resume from the same state: it does not change the rows.");
  }
  segment_starts_.resize(size_t{spec_.max_segments} + 1, filled_);
}

TableOffsets Stager::table_offsets() const {
  return lay_out(staged_tokens_ * spec_.sources->token_bytes, rows_.size(), spans_.size(),
                 spec_.fields[kCuSeqlens] ? segment_starts_.size() : 0, flags_.words().size());
}

void Stager::append_tables(void* slot) const {
  const TableOffsets offsets = table_offsets();
  uint8_t* bytes = static_cast<uint8_t*>(slot);
  std::memcpy(bytes + offsets.rows, rows_.data(), rows_.size() * sizeof(Row));
  std::memcpy(bytes + offsets.spans, spans_.data(), spans_.size() * sizeof(Span));
  if (spec_.fields[kCuSeqlens]) {
    std::memcpy(bytes + offsets.segment_starts, segment_starts_.data(),
                segment_starts_.size() * sizeof(int32_t));
  }
  std::copy(flags_.words().begin(), flags_.words().end(),
            reinterpret_cast<uint64_t*>(bytes + offsets.flags));
}

int64_t Stager::batch_number(Field field) const {
  if (field == kStepTargets) return 0;  // The pipeline writes it, from all of the step's rows.
  return field == kMaxSeqlen ? max_seqlen() : num_targets();
}

int64_t Stager::num_targets() const {
  return with_simd([&] {
    int64_t total = 0;
    for (size_t row = 0; row + 1 < rows_.size(); ++row) {
      for (int32_t i = rows_[row].first_span; i < rows_[row + 1].first_span; ++i) {
        const Span& span = spans_[i];
        const TokenRule targets = token_rule(kTargets, span, spans_[i + 1].start - span.start);
        const uint64_t column = span.start - row * width_ + 1;  // of the span's first target
        total += needs_flags_ ? flags_.count(row, column + targets.first, column + targets.end())
                              : targets.end() - targets.first;
      }
    }
    return total;
  });
}

int32_t Stager::max_seqlen() const {
  if (spec_.max_segments) return static_cast<int32_t>(spec_.sources->length);
  int32_t longest = 0;
  for (size_t i = 1; i < segment_starts_.size(); ++i) {
    longest = std::max(longest, segment_starts_[i] - segment_starts_[i - 1]);
  }
  return longest;
}

}  // namespace torchshards
