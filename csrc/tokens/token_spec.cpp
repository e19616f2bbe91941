#include "tokens/token_spec.h"

#include "tokens/gatherer.h"
#include "tokens/loss_flags.h"

namespace torchshards {
namespace {

// Staging memory starts with room for documents of this average length. The worst case, a document
// for each token, would take thirteen times as much.
constexpr size_t kShortDocumentTokens = 48;

}  // namespace

Sources::Sources(std::vector<std::shared_ptr<const Rows>> all, std::vector<uint32_t> largest,
                 uint32_t row_length)
    : rows(std::move(all)), largest_ids(std::move(largest)), length(row_length) {
  require(!rows.empty(), "there must be a source");
  if (largest_ids.empty()) largest_ids.assign(rows.size(), UINT32_MAX);
  require(largest_ids.size() == rows.size(), "each source needs its largest id");
  uint64_t tokens = 0;
  for (const auto& source : rows) {
    require(source != nullptr, "a source is missing");
    const RowShape& shape = source->shape();
    if (length == 0) length = shape.length;
    token_bytes = std::max(token_bytes, source->corpus().width());
    token_starts.push_back(tokens);
    tokens += source->corpus().num_tokens();
    if (shape.length != length) continue;
    trim_to_multiple =
        std::max(trim_to_multiple, shape.trim_to_multiple ? shape.trim_to_multiple : length);
    has_windows = has_windows || source->parts_span_documents();
    has_listed_runs = has_listed_runs || source->corpus().has_listed_runs();
    has_loss_masks = has_loss_masks || source->corpus().has_loss_masks();
    max_parts = std::max(max_parts, source->max_parts());
  }
  require(length <= kMaxRowLength, "row length out of range");
}

void Sources::copy_narrow(size_t source, Range tokens, void* out) const {
  require(source < rows.size(), "there is no such source");
  require(tokens.count <= UINT32_MAX, "too many tokens");
  Reader reader;
  Gatherer gatherer;
  CachePrefetcher none;
  gatherer.add(reader, rows[source]->corpus(), largest_ids[source], tokens, false, 0, 0);
  gatherer.copy(reader, 0, gatherer.size(), {static_cast<uint8_t*>(out), token_bytes, nullptr, 0},
                none);
}

void TokenSpec::validate() const {
  require(sources && batch_size > 0, "a request needs rows and a batch size");
  require(elements() < INT32_MAX, "a batch holds fewer than 2^31 tokens");
  require(max_segments < INT32_MAX, "a batch holds fewer than 2^31 segments");
  require(exclusions.empty() || exclusions.size() == sources->rows.size(),
          "each source needs its exclusions");
  if (!needs_boundaries()) return;
  for (const auto& rows : sources->rows) {
    if (!rows->parts_span_documents()) continue;
    require(rows->corpus().has_index() || (rows->corpus().separator() && !resident),
            "document boundaries are not known");
  }
}

bool TokenSpec::needs_boundaries() const {
  for (Field field = 0; field < kFieldCount; ++field) {
    if (fields[field] && kFields[field].needs_boundaries) return true;
  }
  return mask_boundaries;
}

size_t TokenSpec::max_token_bytes() const {
  return resident ? 0 : (elements() + batch_size) * sources->token_bytes;
}

size_t TokenSpec::max_spans() const {
  if (sources->has_windows && (needs_boundaries() || !exclusions.empty())) return elements();
  return size_t{batch_size} * std::min(sources->length, sources->max_parts + 1);  // +1: padding
}

size_t TokenSpec::usual_spans() const {
  return std::min(max_spans(), 2 * size_t{batch_size} + elements() / kShortDocumentTokens);
}

size_t TokenSpec::usual_field_bytes(Field field) const {
  const Per per = kFields[field].per;
  const size_t items = per == Per::kToken     ? elements()
                       : per == Per::kRow     ? batch_size
                       : per == Per::kSegment ? (max_segments ? max_segments : usual_spans()) + 1
                                              : 1;
  return items * kFields[field].item_bytes;
}

size_t TokenSpec::usual_narrow_bytes() const {
  const size_t segments = max_segments ? max_segments : usual_spans();
  const size_t flag_words = needs_flags() ? batch_size * flag_words_in_row(sources->length) : 0;
  return lay_out(max_token_bytes(), batch_size + 1, usual_spans() + 1, segments + 1, flag_words)
      .end;
}

TableOffsets lay_out(size_t token_bytes, size_t rows, size_t spans, size_t segment_starts,
                     size_t flag_words) {
  TableOffsets offsets;
  offsets.rows = round_up(token_bytes + 1, 16);  // never empty, so that token 0 can be loaded
  offsets.spans = round_up(offsets.rows + rows * sizeof(Row), 16);
  offsets.segment_starts = offsets.spans + spans * sizeof(Span);
  offsets.flags = round_up(offsets.segment_starts + segment_starts * sizeof(int32_t), 16);
  offsets.end = round_up(offsets.flags + flag_words * sizeof(uint64_t), 16);
  return offsets;
}

}  // namespace torchshards
