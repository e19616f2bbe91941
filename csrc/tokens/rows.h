// The ways to cut a corpus into rows: row number -> ranges of tokens.
#pragma once

#include <set>

#include "order/order.h"
#include "tokens/lanes.h"
#include "tokens/row_plan.h"

namespace torchshards {

constexpr uint32_t kMaxRowLength = 1 << 24;

// Consecutive tokens of the corpus that lie side by side in a row.
struct RowPart {
  Range tokens;
  bool starts_document;
  bool is_excluded = false;  // whether padding stands in its place
  uint32_t padding = 0;      // after the tokens, in the same segment
};

struct DocumentPlace {
  uint64_t number;
  Range tokens;
};

// The token that is a row's last target, if it has one.
struct NextToken {
  static constexpr uint64_t kNone = UINT64_MAX;

  uint64_t position = kNone;
  bool starts_document = false;  // Rows whose parts span documents leave this to their caller.

  explicit operator bool() const { return position != kNone; }
};

// What one thread keeps from row to row while it finds their parts.
struct RowFinder {
  Reader reader;
  KeptLanes lanes{std::make_shared<SharedLanes>()};
  std::vector<std::pair<const Lane*, uint64_t>> row_starts = {};  // see Rows::start_finding()
  // The lanes whose strips have been named already: in this step, and for reading in chunks.
  std::set<LaneId> outlined_lanes = {}, chunked_lanes = {};
  std::vector<uint16_t> bin = {};

  void prefetch_row_starts() {
    for (const auto& [lane, token] : row_starts) lane->prefetch_guide(token);
    for (const auto& [lane, token] : row_starts) lane->prefetch_documents(token);
    row_starts.clear();
  }
};

// How many of a row's first tokens are its prompt.
struct Prompt {
  uint32_t shortest = 0, longest = 0;
  uint32_t min_completion = 1;
  bool masked = false;  // whether the prompt is left out of the loss
  // Whether the range is narrowed to the row before the draw. Otherwise the draw is capped.
  bool is_drawn_within_row = false;

  uint32_t length(uint64_t epoch_key, uint64_t row, uint32_t row_length) const;
};

struct RowShape {
  uint32_t length;
  int64_t pad_id = 0;
  uint32_t trim_to_multiple = 0;  // 0: every batch is `length` wide
  Prompt prompt = {};
  // Whether a row that ends in the middle of a split document has the next token as its last
  // target.
  bool predicts_across_splits = false;
  bool keeps_eos = true;  // whether a truncated document still ends with its end-of-text id
};

class Rows {
 public:
  virtual ~Rows() = default;

  const Corpus& corpus() const { return *corpus_; }
  const RowShape& shape() const { return shape_; }
  uint64_t size() const { return size_; }
  uint64_t num_tokens() const { return num_tokens_; }  // in all rows, without padding
  // A hash of all document lengths, if the rows depend on them. It is part of saved states.
  uint64_t lengths_hash() const { return lengths_hash_; }

  // Call this for all of a step's rows, and then prefetch_row_starts(), to overlap the cache misses
  // that locate() would have one after another.
  virtual void start_finding(RowFinder&, const Draw&) const {}
  // Appends the row's non-empty parts.
  virtual NextToken locate(RowFinder& finder, const Draw& draw,
                           std::vector<RowPart>& parts) const = 0;
  // Like locate(), for read-ahead: it may name more than the row, and reads no token.
  virtual NextToken outline(RowFinder& finder, const Draw& draw,
                            std::vector<RowPart>& parts) const {
    return locate(finder, draw, parts);
  }
  // The reverse of locate(): appends the rows that hold a token of a non-empty document. `key` and
  // `tracks` are those of an epoch, as in Draw.
  virtual void find_rows_holding(Reader& reader, DocumentPlace document, uint64_t key,
                                 const Tracks* tracks, std::vector<uint64_t>& rows) const = 0;
  // The blocks of the block shuffle: every row once, in groups that lie close together in the
  // files.
  virtual Blocks blocks(const Poll& poll) const = 0;
  uint32_t max_parts() const { return max_parts_; }  // in one row
  // Whether one part can hold several documents.
  virtual bool parts_span_documents() const { return false; }

 protected:
  Rows(std::shared_ptr<const Corpus> corpus, RowShape shape);

  std::shared_ptr<const Corpus> corpus_;
  RowShape shape_;
  uint64_t size_ = 0, num_tokens_ = 0, lengths_hash_ = 0;
  uint32_t max_parts_ = 1;
};

std::shared_ptr<Rows> make_windows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                   bool across_files);

// Windows over documents that are shuffled anew each epoch. See Strips for `strip_tokens`.
std::shared_ptr<Rows> make_shuffled_windows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                            uint32_t strip_tokens);

// Rows that lie end to end, as a stream hands them over. Row n is in [bounds[n], bounds[n + 1]).
// If that is longer than a row, the token after the row is its last target.
std::shared_ptr<Rows> make_listed_rows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                       std::vector<uint64_t> bounds);

// Padded or packed rows. `plan` has what write_row_plan() gave for this corpus and rule.
std::shared_ptr<Rows> make_planned_rows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                        RowRule rule, std::shared_ptr<const File> plan);

}  // namespace torchshards
