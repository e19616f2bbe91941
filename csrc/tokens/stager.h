// Turns row numbers into narrow tokens (uint16 or uint32) and the tables from which expand.h
// computes the fields. Every batch of tokens is read through this.
#pragma once

#include "order/schedule.h"
#include "tokens/gatherer.h"
#include "tokens/loss_flags.h"
#include "tokens/token_spec.h"

namespace torchshards {

// One thread's scratch space, reused from step to step.
class Stager {
 public:
  Stager(const TokenSpec& spec, int mapping_bits);

  // `tokens` has room for max_token_bytes(). The result's tables last until the next call.
  // With `out`, rows are expanded while they are still in the cache, and `tokens` is only scratch.
  Batch stage(const Draws& draws, void* tokens, const Outputs* out = nullptr);
  TableOffsets table_offsets() const;
  // Appends the tables to the tokens, so that one copy takes everything to a device.
  void append_tables(void* slot) const;
  int64_t batch_number(Field field) const;  // of a field that is one number for the batch

  RowFinder& finder() { return finder_; }
  Reader& reader() { return finder_.reader; }
  KeptLanes& lanes() { return finder_.lanes; }

 private:
  struct Located {
    const Rows* rows;
    size_t first_part, end_part, end_extent;
    uint32_t length, excluded;  // in tokens; the length includes those that are excluded
    NextToken next;
  };

  int32_t locate(const Draws& draws);
  void mark_excluded(const Draws& draws);
  void find_flags(int32_t width);
  void find_extents(const Draws& draws);
  void add_row(const Draws& draws, size_t number, int32_t width, const uint8_t* tokens);
  void add_parts(const Located& row, uint64_t resident_start, const uint8_t* tokens);
  void add_span(int64_t source, uint64_t length, bool starts_document);
  void pad_to(int32_t end, int64_t pad_id);
  void pad_segment(uint32_t count, int64_t pad_id);
  void add_empty_segments();
  int32_t max_seqlen() const;
  int64_t num_targets() const;

  const TokenSpec& spec_;
  const bool needs_boundaries_, needs_targets_, needs_flags_, only_input_ids_;
  RowFinder finder_;
  std::vector<RowPart> parts_, unmarked_parts_;
  Gatherer gatherer_;
  LossFlags flags_;
  std::vector<Located> located_;
  std::vector<uint64_t> document_starts_;
  std::vector<Row> rows_;
  std::vector<Span> spans_;
  std::vector<int32_t> segment_starts_;

  // Progress through the batch being staged.
  bool rows_are_full_ = false;
  uint64_t staged_tokens_ = 0;
  int32_t width_ = 0, filled_ = 0, documents_ = 0, unscored_until_ = 0;
};

}  // namespace torchshards
