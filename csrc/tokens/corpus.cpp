#include "tokens/corpus.h"

#include <utility>

#include "base/errors.h"
#include "tokens/scan.h"

namespace torchshards {
namespace {

constexpr uint64_t kScanTokens = 1 << 20;

}  // namespace

Corpus::Corpus(std::vector<Shard> shards, std::optional<Separator> separator)
    : shards_(std::make_shared<const std::vector<Shard>>(std::move(shards))),
      separator_(separator) {
  for (size_t number = 0; number < shards_->size(); ++number) {
    const Shard& shard = (*shards_)[number];
    if (shard.has_index() && shard.num_documents() == 0 && shard.num_tokens() > 0) {
      shard.throw_bad_index(0);
    }
    require(shard.num_tokens() <= INT64_MAX - num_tokens(), "too many tokens");
    width_ = std::max(width_, shard.type().staged_width());
    has_listed_runs_ = has_listed_runs_ || shard.has_listed_runs();
    has_index_ = has_index_ && shard.has_index();
    append({number, 0, 0}, shard.num_tokens(), shard.num_documents());
  }
}

void Corpus::append(Slice slice, uint64_t tokens, uint64_t documents) {
  slices_.push_back(slice);
  token_starts_.push_back(num_tokens() + tokens);
  document_starts_.push_back(num_documents() + documents);
}

std::vector<uint64_t> Corpus::block_starts() const {
  std::vector<uint64_t> starts;
  std::pair<size_t, uint64_t> last{SIZE_MAX, 0};
  for_each_slice(token_starts_, {0, num_tokens()}, [&](size_t number, Range part) {
    const Slice& slice = slices_[number];
    for (uint64_t token = slice.first_token; token < slice.first_token + part.count;) {
      const auto [block, next] = (*shards_)[slice.shard].block_of(token);
      const std::pair here(slice.shard, block);
      if (std::exchange(last, here) != here)
        starts.push_back(part.start + token - slice.first_token);
      token = next;
    }
  });
  starts.push_back(num_tokens());
  return starts;
}

std::vector<uint64_t> Corpus::file_starts() const {
  std::vector<uint64_t> starts;
  for (size_t slice = 0; slice < slices_.size(); ++slice) {
    if (slice == 0 || slices_[slice].shard != slices_[slice - 1].shard) {
      starts.push_back(token_starts_[slice]);
    }
  }
  starts.push_back(num_tokens());
  return starts;
}

std::pair<size_t, uint64_t> Corpus::place_of(uint64_t position) const {
  require(position < num_tokens(), "past the end of the corpus");
  const size_t slice = interval_of(token_starts_, position);
  return {slices_[slice].shard, position - token_starts_[slice] + slices_[slice].first_token};
}

void Corpus::copy(Reader& reader, Range tokens, void* out, uint32_t out_width) const {
  uint8_t* to = static_cast<uint8_t*>(out);
  for_each_extent(tokens, [&](const Shard& shard, uint64_t offset, uint64_t count) {
    shard.copy(reader, offset, count, to, out_width);
    to += count * out_width;
  });
}

uint32_t Corpus::token_at(Reader& reader, uint64_t position) const {
  uint32_t token = 0;
  copy(reader, {position, 1}, &token, sizeof token);
  return token;
}

void Corpus::advise(Reader& reader, Range tokens) const {
  // Extents that only a small header separates are joined into one read.
  constexpr uint64_t kGap = 4096;
  const File* file = nullptr;
  Range bytes{0, 0};
  for_each_extent(tokens, [&](const Shard& shard, uint64_t offset, uint64_t count) {
    if (file != &shard.file() || offset - bytes.end() > kGap) {
      if (file) reader.advise(*file, bytes.start, bytes.count);
      file = &shard.file();
      bytes.start = offset;
    }
    bytes.count = offset + count * shard.type().width - bytes.start;
  });
  if (file) reader.advise(*file, bytes.start, bytes.count);
}

void Corpus::advise_index_at(Reader& reader, uint64_t position) const {
  const auto [number, token] = place_of(position);
  const Shard& shard = (*shards_)[number];
  if (!shard.file().is_addressable()) shard.advise_index(reader, shard.document_near(token), 1);
}

void Corpus::advise_index(Reader& reader, Range documents) const {
  for_each_slice(document_starts_, documents, [&](size_t number, Range part) {
    const Slice& slice = slices_[number];
    const Shard& shard = (*shards_)[slice.shard];
    const uint64_t first = part.start - document_starts_[number] + slice.first_document;
    if (!shard.file().is_addressable()) shard.advise_index(reader, first, part.count);
  });
}

Range Corpus::document(Reader& reader, uint64_t number) const {
  uint64_t starts[2];
  document_starts(reader, {number, 1}, starts);
  return {starts[0], starts[1] - starts[0]};
}

void Corpus::document_starts(Reader& reader, Range documents, uint64_t* out) const {
  require(has_index_ && documents.count > 0, "needs an index and at least one document");
  for_each_slice(document_starts_, documents, [&](size_t number, Range part) {
    const Slice& slice = slices_[number];
    const Shard& shard = (*shards_)[slice.shard];
    const uint64_t first = part.start - document_starts_[number] + slice.first_document;
    uint64_t* starts = out + (part.start - documents.start);
    shard.document_starts(reader, first, part.count, starts);
    const uint64_t shift = token_starts_[number] - slice.first_token;
    if (starts[0] < slice.first_token || starts[part.count] + shift > token_starts_[number + 1]) {
      shard.throw_bad_index(first);
    }
    for (uint64_t i = 0; i <= part.count; ++i) starts[i] += shift;
  });
}

uint64_t Corpus::document_at(Reader& reader, uint64_t position) const {
  require(has_index_, "needs an index");
  const auto [shard, token] = place_of(position);
  const size_t slice = interval_of(token_starts_, position);
  const uint64_t found = (*shards_)[shard].document_at(reader, token);
  const uint64_t within = found - slices_[slice].first_document;
  if (within >= document_starts_[slice + 1] - document_starts_[slice]) {
    (*shards_)[shard].throw_bad_index(found);
  }
  return document_starts_[slice] + within;
}

Corpus Corpus::select(const std::vector<Range>& kept) const {
  Corpus subset;
  subset.shards_ = shards_;
  subset.separator_ = separator_;
  subset.width_ = width_;
  subset.has_listed_runs_ = has_listed_runs_;
  Reader reader;
  uint64_t previous_end = 0;
  for (const Range& documents : kept) {
    require(documents.start >= previous_end, "document ranges must ascend");
    for_each_slice(document_starts_, documents, [&](size_t number, Range part) {
      const Slice& slice = slices_[number];
      const uint64_t start = document(reader, part.start).start;
      const uint64_t end = document(reader, part.end() - 1).end();
      const uint64_t first = part.start - document_starts_[number] + slice.first_document;
      if (end < start) (*shards_)[slice.shard].throw_bad_index(first);
      subset.append({slice.shard, start - token_starts_[number] + slice.first_token, first},
                    end - start, part.count);
    });
    previous_end = documents.end();
  }
  return subset;
}

void Corpus::find_document_starts(Reader& reader, Range tokens, const void* copied,
                                  uint32_t copied_width, std::vector<uint64_t>& found) const {
  require(has_index_ || separator_, "document boundaries need an index or a separator");
  for_each_slice(token_starts_, tokens, [&](size_t slice, Range part) {
    if (part.start > tokens.start) found.push_back(part.start);
    if ((*shards_)[slices_[slice].shard].has_index())
      return find_indexed_starts(reader, slice, part, found);
    const auto on_separator = [&](uint64_t index) {
      const uint64_t start = part.start + index + !separator_->comes_first;
      if (start > part.start && start < part.end()) found.push_back(start);
    };
    if (!copied) {
      return for_each_place_of(reader, separator_->id, part, on_separator);
    }
    const uint64_t skipped = (part.start - tokens.start) * copied_width;
    for_each_match(static_cast<const uint8_t*>(copied) + skipped, {copied_width}, part.count,
                   separator_->id, on_separator);
  });
}

void Corpus::read_document_starts(Reader& reader, Range tokens,
                                  std::vector<uint64_t>& found) const {
  if (!has_index_) advise(reader, tokens);
  find_document_starts(reader, tokens, nullptr, 0, found);
}

void Corpus::find_indexed_starts(Reader& reader, size_t slice, Range tokens,
                                 std::vector<uint64_t>& found) const {
  constexpr uint64_t kDocumentsAtOnce = 16;
  const Shard& shard = (*shards_)[slices_[slice].shard];
  const uint64_t shift = token_starts_[slice] - slices_[slice].first_token;
  const uint64_t end = tokens.end() - shift;
  uint64_t reached = tokens.start - shift;
  // The index's last entry is checked to be the shard's end, so this stops there at the latest.
  for (uint64_t document = shard.document_at(reader, reached);; document += kDocumentsAtOnce) {
    const uint64_t count = std::min(kDocumentsAtOnce, shard.num_documents() - document);
    uint64_t starts[kDocumentsAtOnce + 1];
    shard.document_starts(reader, document, count, starts);
    if (starts[0] > reached) shard.throw_bad_index(document);
    for (uint64_t i = 1; i <= count; ++i) {
      if (starts[i] >= end) return;
      if (starts[i] > reached) found.push_back((reached = starts[i]) + shift);
    }
  }
}

Corpus Corpus::indexed(const Poll& poll) const {
  if (has_index_) return *this;
  std::vector<std::shared_ptr<Index>> indexes(shards_->size());
  for (size_t number = 0; number < indexes.size(); ++number) {
    if ((*shards_)[number].has_index()) continue;
    // Only an indexed corpus has subsets, so here each slice is a whole shard.
    const uint64_t first = token_starts_[number], end = token_starts_[number + 1];
    std::vector<uint64_t> ends;
    for (uint64_t start = first; start < end; start += kScanTokens) {
      poll();
      Reader reader;
      advise(reader, {start, std::min(2 * kScanTokens, end - start)});
      // One more token, to notice a document that starts exactly where the next scan does.
      read_document_starts(reader, {start, std::min(kScanTokens + 1, end - start)}, ends);
    }
    if (end > first) ends.push_back(end);
    for (uint64_t& position : ends) position -= first;
    indexes[number] = make_listed_index((*shards_)[number].name(), std::move(ends));
  }
  return with_indexes(indexes);
}

Corpus Corpus::with_indexes(const std::vector<std::shared_ptr<Index>>& indexes) const {
  require(!has_index_ && indexes.size() == shards_->size(), "each shard needs an entry");
  std::vector<Shard> shards = *shards_;
  for (size_t number = 0; number < shards.size(); ++number) {
    if (indexes[number]) shards[number] = shards[number].with_index(indexes[number]);
  }
  return Corpus(std::move(shards), separator_);
}

}  // namespace torchshards
