// Some of the stored documents of a corpus, in any order and perhaps repeated, laid end to end.
// It lists excerpts. An excerpt is consecutive documents that are consecutive in the files too.
#pragma once

#include "base/packed_numbers.h"

namespace torchshards {

class Selection {
 public:
  struct Excerpt {
    Range tokens, documents;                 // in the selection
    uint64_t stored_token, stored_document;  // where it starts among all that are stored
  };

  // Adds stored documents and their tokens. Call finish() after the last.
  void append(Range documents, Range tokens) {
    if (documents.start != stored_end_) {
      ascends_ = ascends_ && (documents.start > stored_end_ || stored_end_ == UINT64_MAX);
      start_excerpt(tokens.start, documents.start);
    }
    stored_end_ = documents.end();
    stored_token_end_ = tokens.end();
    num_tokens_ += tokens.count;
    num_documents_ += documents.count;
  }

  void finish() {
    start_excerpt(stored_token_end_, num_documents_ ? stored_end_ : 0);  // a sentinel
    if (num_pending_) pack_pending();
  }

  uint64_t num_tokens() const { return num_tokens_; }
  uint64_t num_documents() const { return num_documents_; }
  size_t size() const { return columns_[kToken].size() - 1; }
  bool ascends() const { return ascends_; }  // whether it is in stored order, with no repeats

  Excerpt operator[](size_t i) const {
    return {range_of(kToken, i), range_of(kDocument, i), columns_[kStoredToken][i],
            columns_[kStoredDocument][i]};
  }

  size_t excerpt_of_token(uint64_t position) const { return columns_[kToken].last_up_to(position); }

  // Calls visit(stored tokens) for each excerpt's non-empty part of `tokens`.
  template <class Visit>
  void for_each_token_part(Range tokens, Visit&& visit) const {
    for (size_t i = excerpt_of_token(tokens.start); tokens.count > 0; ++i) {
      const Range whole = range_of(kToken, i);
      const uint64_t taken = std::min(tokens.count, whole.end() - tokens.start);
      if (taken) visit(Range{columns_[kStoredToken][i] + tokens.start - whole.start, taken});
      tokens = {tokens.start + taken, tokens.count - taken};
    }
  }

  // Calls visit(excerpt, its part of `documents`).
  template <class Visit>
  void for_each_document_part(Range documents, Visit&& visit) const {
    for (size_t i = columns_[kDocument].last_up_to(documents.start); documents.count > 0; ++i) {
      const Excerpt excerpt = (*this)[i];
      const uint64_t taken = std::min(documents.count, excerpt.documents.end() - documents.start);
      visit(excerpt, Range{documents.start, taken});
      documents = {documents.start + taken, documents.count - taken};
    }
  }

  // Only if it ascends: how many of its tokens are stored before this one.
  uint64_t tokens_before(uint64_t stored_token) const {
    const size_t i = columns_[kStoredToken].last_up_to(stored_token);
    if (i == size()) return num_tokens_;
    const Excerpt excerpt = (*this)[i];
    const uint64_t passed = stored_token - std::min(stored_token, excerpt.stored_token);
    return excerpt.tokens.start + std::min(passed, excerpt.tokens.count);
  }

  // The numbers that a stored document has in the selection.
  std::vector<uint64_t> numbers_of(uint64_t stored_document) const {
    std::vector<uint64_t> numbers;
    const size_t first = ascends_ ? columns_[kStoredDocument].last_up_to(stored_document) : 0;
    for (size_t i = first; i < (ascends_ ? std::min(first + 1, size()) : size()); ++i) {
      const uint64_t within = stored_document - columns_[kStoredDocument][i];
      const Range documents = range_of(kDocument, i);
      if (within < documents.count) numbers.push_back(documents.start + within);
    }
    return numbers;
  }

 private:
  enum Column { kToken, kDocument, kStoredToken, kStoredDocument, kColumns };

  Range range_of(Column column, size_t i) const {
    const uint64_t start = columns_[column][i];
    return {start, columns_[column][i + 1] - start};
  }

  void start_excerpt(uint64_t stored_token, uint64_t stored_document) {
    pending_[kToken][num_pending_] = num_tokens_;
    pending_[kDocument][num_pending_] = num_documents_;
    pending_[kStoredToken][num_pending_] = stored_token;
    pending_[kStoredDocument][num_pending_] = stored_document;
    ascends_ = ascends_ && stored_token >= stored_token_end_;  // A damaged index may not.
    if (++num_pending_ == PackedNumbers::kBlockSize) pack_pending();
  }

  void pack_pending() {
    for (int column = 0; column < kColumns; ++column) {
      columns_[column].append_block(pending_[column], num_pending_,
                                    ascends_ || column < kStoredToken);
    }
    num_pending_ = 0;
  }

  PackedNumbers columns_[kColumns];
  uint64_t pending_[kColumns][PackedNumbers::kBlockSize];
  size_t num_pending_ = 0;
  uint64_t num_tokens_ = 0, num_documents_ = 0, stored_end_ = UINT64_MAX, stored_token_end_ = 0;
  bool ascends_ = true;
};

}  // namespace torchshards
