// Row numbers -> narrow tokens and the tables that the expand step needs. The one read path.
#pragma once

#include "expand.h"
#include "rows.h"
#include "schedule.h"

namespace torchshards {

struct Request {
  std::shared_ptr<const Rows> rows;
  uint32_t batch_size = 0;
  std::array<bool, kFieldCount> fields = {};
  bool max_seqlen = false;
  bool mask_boundaries = false;
  bool trim = true;  // as far as the rows ask for it
  // The expand step is given the whole corpus, so spans point into that and no token is staged.
  bool resident = false;

  void validate() const;
  bool needs_boundaries() const;
  size_t elements() const { return size_t{batch_size} * rows->shape().length; }
  size_t max_token_bytes() const;
  size_t max_spans() const;
  size_t max_slot_bytes() const;
};

// Where the tables lie in a slot, in bytes. The tokens come first.
struct SlotLayout {
  size_t rows, spans, segment_starts, end;
};

// One thread's scratch space, reused from step to step.
class Stager {
 public:
  explicit Stager(const Request& request) : request_(request) {}

  // `tokens` has room for max_token_bytes(). The result's tables last until the next call.
  Batch stage(const Draws& draws, void* tokens);
  // Appends the tables to the tokens, so that one copy takes everything to a device.
  SlotLayout append_tables(void* slot) const;
  int32_t max_seqlen() const;

  // Starts reading these rows from disk.
  void advise(const Draws& draws);

 private:
  struct Located {
    size_t first_piece, end_piece;
    uint32_t length;
    bool has_next;
  };

  int32_t locate(Reader& reader, const Draws& draws);
  void stage_row(Reader& reader, const Located& row, uint32_t unscored, uint8_t* tokens);
  void prefetch(Reader& reader, size_t first_piece) const;
  void add_span(int64_t source, uint64_t length, bool starts_document);
  void pad_to(int32_t end);

  const Request& request_;
  std::vector<Piece> pieces_;
  std::vector<Located> located_;
  std::vector<uint64_t> cuts_;
  std::vector<Row> rows_;
  std::vector<Span> spans_;
  std::vector<int32_t> segment_starts_;

  // Progress through the batch being staged.
  uint64_t staged_tokens_ = 0;
  int32_t filled_ = 0, documents_ = 0, unscored_until_ = 0;
};

}  // namespace torchshards
