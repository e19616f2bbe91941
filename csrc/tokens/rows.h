// The three ways to cut a corpus into rows: row number -> ranges of tokens.
#pragma once

#include "order/blocks.h"
#include "tokens/corpus.h"

namespace torchshards {

constexpr uint32_t kMaxRowLength = 1 << 24;

struct RowPart {
  Range tokens;
  bool starts_document;
};

// How many of a row's first tokens are its prompt.
struct Prompt {
  uint32_t shortest = 0, longest = 0;
  uint32_t min_completion = 1;
  bool masked = false;

  uint32_t length(uint64_t epoch_key, uint64_t row, uint32_t row_length) const;
};

struct RowShape {
  uint32_t length;
  int64_t pad_id = 0;
  uint32_t trim_to_multiple = 0;  // 0: every batch is `length` wide
  Prompt prompt = {};
};

class Rows {
 public:
  virtual ~Rows() = default;

  const Corpus& corpus() const { return *corpus_; }
  const RowShape& shape() const { return shape_; }
  uint64_t size() const { return size_; }
  uint64_t num_tokens() const { return num_tokens_; }  // in all rows, without padding
  // Of every document's length, where the rows depend on those. It is part of saved states.
  uint64_t lengths_hash() const { return lengths_hash_; }

  // Appends the row's non-empty pieces. True if the token after the last one is its last target.
  virtual bool locate(Reader& reader, uint64_t row, std::vector<RowPart>& pieces) const = 0;
  // Like locate(), for read-ahead: it may name more than the row, and reads no token.
  virtual bool outline(Reader& reader, uint64_t row, std::vector<RowPart>& pieces) const {
    return locate(reader, row, pieces);
  }
  // Every row once, in groups that lie close together.
  virtual Blocks blocks(const Poll& poll) const = 0;
  uint32_t max_pieces() const { return max_pieces_; }  // in one row
  // Whether one piece can hold several documents.
  virtual bool pieces_span_documents() const { return false; }

 protected:
  Rows(std::shared_ptr<const Corpus> corpus, RowShape shape);

  std::shared_ptr<const Corpus> corpus_;
  RowShape shape_;
  uint64_t size_ = 0, num_tokens_ = 0, lengths_hash_ = 0;
  uint32_t max_pieces_ = 1;
};

std::shared_ptr<Rows> make_windows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                   bool across_files);

// Documents under `min_length` give no row. Longer ones than a row are split, or else truncated.
std::shared_ptr<Rows> make_padded(std::shared_ptr<const Corpus> corpus, RowShape shape, bool split,
                                  uint64_t min_length, const Poll& poll);

std::shared_ptr<Rows> make_packed(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                  const Poll& poll);

}  // namespace torchshards
