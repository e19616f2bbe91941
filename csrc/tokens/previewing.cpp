#include "tokens/previewing.h"

namespace torchshards {

void advise_rows(const TokenSpec& spec, RowFinder& finder, const Draws& draws) {
  constexpr size_t kMostChunkedLanes = 1 << 13;  // Naming a lane again costs only time.
  const bool needs_flags = spec.needs_flags(), needs_boundaries = spec.needs_boundaries();
  const bool needs_targets = spec.needs_targets();
  if (spec.resident && !needs_flags) return;
  Reader& reader = finder.reader;
  reader.refresh();
  finder.outlined_lanes.clear();
  if (finder.chunked_lanes.size() > kMostChunkedLanes) finder.chunked_lanes.clear();
  // Unshuffled rows follow one another, and become one large read.
  const Corpus* corpus = nullptr;
  Range joined{0, 0};
  const auto advise_joined = [&] {
    if (corpus && !spec.resident) corpus->advise(reader, joined);
    if (corpus && needs_flags) corpus->advise_loss_masks(reader, joined);
  };
  std::vector<RowPart> parts;
  for (size_t number = 0; number < draws.rows.size(); ++number) {
    const Rows& rows = *spec.sources->rows.at(draws.sources[number]);
    if (draws.rows[number] >= rows.size()) continue;
    if (reader.advice().is_for_chunks && !spec.in_chunks.at(draws.sources[number])) continue;
    parts.clear();
    if (rows.outline(finder, draws[number], parts) && needs_targets) ++parts.back().tokens.count;
    if (needs_boundaries && rows.parts_span_documents()) {
      rows.corpus().advise_index_at(reader, parts[0].tokens.start);
    }
    for (const RowPart& part : parts) {
      const Range tokens = part.tokens;
      if (corpus == &rows.corpus() && tokens.start >= joined.start &&
          tokens.start <= joined.end()) {
        joined.count = std::max(joined.end(), tokens.end()) - joined.start;
        continue;
      }
      advise_joined();
      corpus = &rows.corpus();
      joined = tokens;
    }
  }
  advise_joined();
}

std::vector<uint64_t> attention_costs(const Sources& sources, RowFinder& finder,
                                      const Draws& draws) {
  finder.reader.refresh();
  std::vector<uint64_t> costs(draws.rows.size()), ends;
  std::vector<RowPart> parts;
  for (size_t number = 0; number < costs.size(); ++number) {
    const Rows& rows = *sources.rows.at(draws.sources[number]);
    if (draws.rows[number] >= rows.size()) throw std::out_of_range("row number out of range");
    require(rows.corpus().has_index(), "costs need an index");
    parts.clear();
    rows.outline(finder, draws[number], parts);
    uint64_t padding = sources.length;
    for (const RowPart& part : parts) {
      ends.clear();
      if (rows.parts_span_documents()) {
        rows.corpus().find_document_starts(finder.reader, part.tokens, nullptr, 0, ends);
      }
      ends.push_back(part.tokens.end() + part.padding);
      uint64_t start = part.tokens.start;
      for (const uint64_t end : ends) {
        costs[number] += (end - start) * (end - start);
        start = end;
      }
      padding -= std::min(padding, part.tokens.count + part.padding);
    }
    // Padding is a segment too, unless the batch is trimmed to its longest row.
    if (!rows.shape().trim_to_multiple) costs[number] += padding * padding;
  }
  return costs;
}

}  // namespace torchshards
