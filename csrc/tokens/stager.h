// Turns row numbers into narrow tokens (uint16 or uint32) and the tables from which expand.h
// computes the fields. Every batch of tokens is read through this.
#pragma once

#include "order/schedule.h"
#include "tokens/exclusions.h"
#include "tokens/gatherer.h"
#include "tokens/loss_flags.h"
#include "tokens/rows.h"

namespace torchshards {

// The rows that batches are drawn from: one source, or those of a mixture.
struct Sources {
  // Reading an id above a source's largest is an error. If `largest` is empty, every id is
  // accepted. Only sources with rows of `row_length` can be drawn. 0 stands for the first one's.
  explicit Sources(std::vector<std::shared_ptr<const Rows>> all, std::vector<uint32_t> largest = {},
                   uint32_t row_length = 0);

  // Copies part of one source's corpus, making each token `token_bytes` wide.
  void copy_narrow(size_t source, Range tokens, void* out) const;

  std::vector<std::shared_ptr<const Rows>> rows;
  std::vector<uint32_t> largest_ids;
  std::vector<uint64_t> token_starts;  // where each corpus would start if all were laid end to end
  uint32_t length = 0, token_bytes = 2, trim_to_multiple = 1;
  uint32_t max_parts = 1;
  bool has_windows = false, has_listed_runs = false, has_loss_masks = false;
};

// Which batches to make of some sources.
struct TokenSpec {
  std::shared_ptr<const Sources> sources;
  uint32_t batch_size = 0;
  std::array<bool, kFieldCount> fields = {};
  bool mask_boundaries = false;
  bool trim = true;  // whether a batch may be narrower than `length`, if its rows allow that
  // The expand step is given all corpora, so spans point into those and no token is staged.
  bool resident = false;
  uint64_t fetch_ahead_bytes = 0;  // of remote files' pieces; 0 if there are none
  // If it is not 0, cu_seqlens is padded to this many segments, and max_seqlen is the row length.
  uint32_t max_segments = 0;
  std::shared_ptr<SharedLanes> lanes = std::make_shared<SharedLanes>();
  std::vector<std::shared_ptr<const Exclusions>> exclusions = {};  // none, or one or null a source

  void validate() const;
  bool needs_boundaries() const;
  bool needs_targets() const {
    return fields[kTargets] || fields[kLossMask] || fields[kNumTargets];
  }
  bool needs_flags() const {
    return sources->has_loss_masks && (needs_targets() || fields[kLabels]);
  }
  size_t elements() const { return size_t{batch_size} * sources->length; }
  size_t max_token_bytes() const;
  size_t max_spans() const;
  // What a field, or a narrow batch with its tables, takes unless documents are unusually short.
  size_t usual_field_bytes(Field field) const;
  size_t usual_narrow_bytes() const;
  size_t usual_spans() const;
};

// Where the tables lie in a slot, in bytes. The tokens come first.
struct TableOffsets {
  size_t rows, spans, segment_starts, flags, end;
};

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

  // Starts reading these rows from disk.
  void advise(const Draws& draws);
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
  void pad_segments();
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
