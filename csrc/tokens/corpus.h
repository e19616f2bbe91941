// Shards, or chosen documents of them, laid end to end as one sequence of tokens.
// Rows and batches refer to tokens by their position in that sequence.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "tokens/shard.h"

namespace torchshards {

// The id that separates documents in a shard that has no index.
struct Separator {
  uint32_t id;
  bool comes_first;  // it starts a document (BOS) instead of ending one (EOS)
};

class Corpus {
 public:
  Corpus(std::vector<Shard> shards, std::optional<Separator> separator);

  uint64_t num_tokens() const { return token_starts_.back(); }
  uint32_t width() const { return width_; }  // the bytes that hold any of its ids: 2 or 4
  bool has_index() const { return has_index_; }
  uint64_t num_documents() const { return document_starts_.back(); }
  const std::optional<Separator>& separator() const { return separator_; }
  // Where each file's tokens start, then the total.
  std::vector<uint64_t> file_starts() const;

  // Where each block of the block shuffle starts, then the total.
  std::vector<uint64_t> block_starts() const;

  // The shard that holds a token, and where in that shard it is.
  std::pair<size_t, uint64_t> place_of(uint64_t position) const;

  // Copies tokens to `out`, each `out_width` bytes wide, which is at least width().
  void copy(Reader& reader, Range tokens, void* out, uint32_t out_width) const;
  uint32_t token_at(Reader& reader, uint64_t position) const;
  void advise(Reader& reader, Range tokens) const;
  // See Shard::has_listed_runs().
  bool has_listed_runs() const { return has_listed_runs_; }
  void prefetch_runs(uint64_t position, bool first_round) const {
    if (!has_listed_runs_) return;
    const size_t slice = interval_of(token_starts_.data(), slices_.size(), position);
    (*shards_)[slices_[slice].shard].prefetch_runs(
        position - token_starts_[slice] + slices_[slice].first_token, first_round);
  }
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
  // The documents in `kept`, which must ascend. No token is copied.
  Corpus select(const std::vector<Range>& kept) const;

  // Appends, in order, the positions after the first in `tokens` at which a document starts.
  // For a shard with no index, it looks for the separator in `copied`, the result of copy(), or in
  // the file if that is null.
  // A file's first token always starts a document.
  void find_document_starts(Reader& reader, Range tokens, const void* copied, uint32_t copied_width,
                            std::vector<uint64_t>& found) const;
  // The same, for tokens that have been neither copied nor advised.
  void read_document_starts(Reader& reader, Range tokens, std::vector<uint64_t>& found) const;

  // This corpus with an index for every shard, found by reading the ones that have none.
  Corpus indexed(const Poll& poll) const;
  // The same, but with an index for each shard from the caller, or null to leave it as it is.
  Corpus with_indexes(const std::vector<std::shared_ptr<Index>>& indexes) const;

 private:
  // Consecutive whole documents of one shard.
  struct Slice {
    size_t shard;
    uint64_t first_token, first_document;
  };

  Corpus() = default;
  void append(Slice slice, uint64_t tokens, uint64_t documents);
  void find_indexed_starts(Reader& reader, size_t slice, Range tokens,
                           std::vector<uint64_t>& found) const;
  template <class Visit>
  void for_each_slice(const std::vector<uint64_t>& starts, Range range, Visit&& visit) const;

  std::shared_ptr<const std::vector<Shard>> shards_;
  std::optional<Separator> separator_;
  uint32_t width_ = 2;
  bool has_index_ = true, has_listed_runs_ = false;
  std::vector<Slice> slices_;
  std::vector<uint64_t> token_starts_{0}, document_starts_{0};
};

// Calls visit(slice, part) for each slice's non-empty part of `range`. The range is in tokens if
// `starts` is `token_starts_`, and in documents if it is `document_starts_`.
// This and for_each_extent() are inlined by force, because they run for every row.
template <class Visit>
[[gnu::always_inline]] inline void Corpus::for_each_slice(const std::vector<uint64_t>& starts,
                                                          Range range, Visit&& visit) const {
  if (range.start > starts.back() || range.count > starts.back() - range.start) {
    throw std::out_of_range("past the end of the corpus");
  }
  for (size_t slice = interval_of(starts, range.start); range.count > 0; ++slice) {
    const uint64_t taken = std::min(range.count, starts[slice + 1] - range.start);
    if (taken) visit(slice, Range{range.start, taken});
    range = {range.start + taken, range.count - taken};
  }
}

template <class Visit>
[[gnu::always_inline]] inline void Corpus::for_each_extent(Range tokens, Visit&& visit) const {
  for_each_slice(token_starts_, tokens, [&](size_t slice, Range part) {
    const Shard& shard = (*shards_)[slices_[slice].shard];
    shard.for_each_extent(part.start - token_starts_[slice] + slices_[slice].first_token,
                          part.count,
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
