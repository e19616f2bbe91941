// Shards, or chosen documents of them, laid end to end as one sequence of tokens.
// Rows and batches refer to tokens by their position in that sequence. A stored position, or the
// stored number of a document, counts through all that the shards hold, chosen or not.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <stdexcept>

#include "tokens/selection.h"
#include "tokens/shard.h"

namespace torchshards {

// The id that separates documents in a shard that has no index.
struct Separator {
  uint32_t id;
  bool comes_first;  // it starts a document (BOS) instead of ending one (EOS)
};

using WriteBytes = std::function<void(const void* bytes, size_t size)>;

class Corpus {
 public:
  Corpus(std::vector<Shard> shards, std::optional<Separator> separator);

  uint64_t num_tokens() const {
    return selection_ ? selection_->num_tokens() : token_starts_.back();
  }
  uint32_t width() const { return width_; }  // the bytes that hold any of its ids: 2 or 4
  bool has_index() const { return has_index_; }
  uint64_t num_documents() const {
    return selection_ ? selection_->num_documents() : document_starts_.back();
  }
  const std::optional<Separator>& separator() const { return separator_; }
  bool has_loss_masks() const { return has_loss_masks_; }
  const Selection* selection() const { return selection_.get(); }  // null if it has all documents
  bool is_one_file() const { return is_one_file_; }                // see select_ranges()
  // Where each file's tokens start, then the total.
  std::vector<uint64_t> file_starts() const;

  // Where each block of the block shuffle starts, then the total.
  std::vector<uint64_t> block_starts() const;

  // The shard that holds a token, and where in that shard it is.
  std::pair<size_t, uint64_t> place_of(uint64_t position) const;

  uint64_t stored_position(uint64_t position) const {
    if (selection_) for_each_stored({position, 1}, [&](Range stored) { position = stored.start; });
    return position;
  }

  // Copies tokens to `out`, each `out_width` bytes wide, which is at least width().
  void copy(Reader& reader, Range tokens, void* out, uint32_t out_width) const;
  uint32_t token_at(Reader& reader, uint64_t position) const;
  void advise(Reader& reader, Range tokens) const;
  void advise_loss_masks(Reader& reader, Range tokens) const;
  // See Shard::has_listed_runs().
  bool has_listed_runs() const { return has_listed_runs_; }
  void prefetch_runs(uint64_t position, bool first_round) const {
    if (!has_listed_runs_ || selection_) return;
    const size_t shard = interval_of(token_starts_.data(), shards_->size(), position);
    (*shards_)[shard].prefetch_runs(position - token_starts_[shard], first_round);
  }
  // Calls visit(stored positions) for each part of `tokens` that is stored together.
  template <class Visit>
  void for_each_stored(Range tokens, Visit&& visit) const;
  // Calls visit(shard, range of its tokens) for each such part, within one shard.
  template <class Visit>
  void for_each_in_shard(Range tokens, Visit&& visit) const;
  // Calls visit(shard, byte offset, token count) for each extent of `tokens`.
  template <class Visit>
  void for_each_extent(Range tokens, Visit&& visit) const;

  // Calls found(index within `tokens`), in order, for each token that equals `id`.
  template <class Found>
  void for_each_place_of(Reader& reader, uint32_t id, Range tokens, Found&& found) const;

  // Says that the index is going to be read near a token, or for some documents.
  void advise_index_at(Reader& reader, uint64_t position) const;
  void advise_index(Reader& reader, Range documents) const;

  // These need an index.
  Range document(Reader& reader, uint64_t number) const;
  // Writes `documents.count + 1` positions: each document's start, then the end of the last.
  void document_starts(Reader& reader, Range documents, uint64_t* out) const;
  uint64_t document_at(Reader& reader, uint64_t position) const;
  void stored_numbers(Range documents, uint64_t* out) const;
  // The numbers that a stored document has here: none, one, or more if a selection repeats it.
  std::vector<uint64_t> numbers_of(uint64_t stored_document) const;
  // The stored number of each shard's first document, and then the total.
  const std::vector<uint64_t>& first_documents() const { return document_starts_; }
  // The selection is of stored documents, and replaces any other. selecting.h makes them.
  Corpus with_selection(std::shared_ptr<const Selection> selection, bool as_one_file) const;
  [[noreturn]] void throw_bad_index(uint64_t document) const;

  // Appends, in order, the positions after the first in `tokens` at which a document starts.
  // For a shard with no index, it looks for the separator in `copied`, the result of copy(), or in
  // the file if that is null.
  // A file's first token always starts a document.
  void find_document_starts(Reader& reader, Range tokens, const void* copied, uint32_t copied_width,
                            std::vector<uint64_t>& found) const;
  // The same, for tokens that have been neither copied nor advised.
  void read_document_starts(Reader& reader, Range tokens, std::vector<uint64_t>& found) const;

  // Reads a shard for its separators, and gives the ends of its documents, some at a time.
  void find_ends(size_t shard, const Poll& poll,
                 const std::function<void(const std::vector<uint64_t>&)>& found) const;
  // This corpus with an index for every shard, found by reading the ones that have none.
  Corpus indexed(const Poll& poll) const;
  // The same, but with an index for each shard from the caller, or null to leave it as it is.
  Corpus with_indexes(const std::vector<std::shared_ptr<Index>>& indexes) const;

 private:
  static void check_range(Range range, uint64_t size) {
    if (range.start > size || range.count > size - range.start) {
      throw std::out_of_range("past the end of the corpus");
    }
  }
  template <class Visit>
  static void for_each_shard(const std::vector<uint64_t>& starts, Range stored, Visit&& visit);
  template <class Visit>
  void for_each_excerpt(Range documents, Visit&& visit) const;

  std::shared_ptr<const std::vector<Shard>> shards_;
  std::shared_ptr<const Selection> selection_;
  std::optional<Separator> separator_;
  uint32_t width_ = 2;
  bool has_index_ = true, has_listed_runs_ = false, has_loss_masks_ = false, is_one_file_ = false;
  std::vector<uint64_t> token_starts_{0}, document_starts_{0};  // of each shard, as stored
};

// Calls visit(shard number, range within it) for each shard's non-empty part of `stored`. That is
// in tokens if `starts` is `token_starts_`, and in documents if it is `document_starts_`.
// This and the next three are inlined by force, because they run for every row.
template <class Visit>
[[gnu::always_inline]] inline void Corpus::for_each_shard(const std::vector<uint64_t>& starts,
                                                          Range stored, Visit&& visit) {
  for (size_t shard = interval_of(starts, stored.start); stored.count > 0; ++shard) {
    const uint64_t taken = std::min(stored.count, starts[shard + 1] - stored.start);
    if (taken) visit(shard, Range{stored.start - starts[shard], taken});
    stored = {stored.start + taken, stored.count - taken};
  }
}

template <class Visit>
[[gnu::always_inline]] inline void Corpus::for_each_stored(Range tokens, Visit&& visit) const {
  check_range(tokens, num_tokens());
  selection_ ? selection_->for_each_token_part(tokens, visit) : visit(tokens);
}

template <class Visit>
[[gnu::always_inline]] inline void Corpus::for_each_in_shard(Range tokens, Visit&& visit) const {
  for_each_stored(tokens, [&](Range stored) __attribute__((always_inline)) {
    for_each_shard(token_starts_, stored,
                   [&](size_t shard, Range part)
                       __attribute__((always_inline)) { visit((*shards_)[shard], part); });
  });
}

template <class Visit>
[[gnu::always_inline]] inline void Corpus::for_each_extent(Range tokens, Visit&& visit) const {
  for_each_in_shard(tokens, [&](const Shard& shard, Range part) __attribute__((always_inline)) {
    shard.for_each_extent(part.start, part.count,
                          [&](uint64_t offset, uint64_t count) { visit(shard, offset, count); });
  });
}

template <class Found>
void Corpus::for_each_place_of(Reader& reader, uint32_t id, Range tokens, Found&& found) const {
  constexpr uint64_t kTokensAtOnce = 1 << 14;
  uint16_t places[kTokensAtOnce];
  uint64_t passed = 0;
  for_each_extent(tokens, [&](const Shard& shard, uint64_t offset, uint64_t count) {
    for (uint64_t done = 0; done < count; done += kTokensAtOnce) {
      const size_t hits = shard.find(reader, offset + done * shard.type().width,
                                     std::min(kTokensAtOnce, count - done), id, places);
      for (size_t hit = 0; hit < hits; ++hit) found(passed + done + places[hit]);
    }
    passed += count;
  });
}

}  // namespace torchshards
