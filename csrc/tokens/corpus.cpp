#include "tokens/corpus.h"

#include <numeric>
#include <utility>

#include "base/errors.h"
#include "tokens/scan.h"

namespace torchshards {
namespace {

constexpr uint64_t kScanTokens = 1 << 20;

// Appends the start of each document in a shard's `tokens` but the first, plus `shift`.
void find_indexed_starts(Reader& reader, const Shard& shard, Range tokens, uint64_t shift,
                         std::vector<uint64_t>& found) {
  constexpr uint64_t kDocumentsAtOnce = 16;
  uint64_t reached = tokens.start;
  // The index's last entry is checked to be the shard's end, so this stops there at the latest.
  for (uint64_t document = shard.document_at(reader, reached);; document += kDocumentsAtOnce) {
    const uint64_t count = std::min(kDocumentsAtOnce, shard.num_documents() - document);
    uint64_t starts[kDocumentsAtOnce + 1];
    shard.document_starts(reader, document, count, starts);
    if (starts[0] > reached) shard.throw_bad_index(document);
    for (uint64_t i = 1; i <= count; ++i) {
      if (starts[i] >= tokens.end()) return;
      if (starts[i] > reached) found.push_back((reached = starts[i]) + shift);
    }
  }
}

}  // namespace

Corpus::Corpus(std::vector<Shard> shards, std::optional<Separator> separator)
    : shards_(std::make_shared<const std::vector<Shard>>(std::move(shards))),
      separator_(separator) {
  for (const Shard& shard : *shards_) {
    if (shard.has_index() && shard.num_documents() == 0 && shard.num_tokens() > 0) {
      shard.throw_bad_index(0);
    }
    require(shard.num_tokens() <= INT64_MAX - num_tokens(), "too many tokens");
    width_ = std::max(width_, shard.type().staged_width());
    has_listed_runs_ = has_listed_runs_ || shard.has_listed_runs();
    has_index_ = has_index_ && shard.has_index();
    has_loss_masks_ = has_loss_masks_ || !shard.loss_masks().empty();
    token_starts_.push_back(num_tokens() + shard.num_tokens());
    document_starts_.push_back(num_documents() + shard.num_documents());
  }
}

// Calls visit(excerpt, its part of `documents`). A corpus with no selection is one excerpt.
template <class Visit>
void Corpus::for_each_excerpt(Range documents, Visit&& visit) const {
  check_range(documents, num_documents());
  if (selection_) return selection_->for_each_document_part(documents, visit);
  visit(Selection::Excerpt{{0, num_tokens()}, {0, num_documents()}, 0, 0}, documents);
}

std::vector<uint64_t> Corpus::block_starts() const {
  std::vector<uint64_t> starts;
  std::pair<const Shard*, uint64_t> last{nullptr, 0};
  uint64_t position = 0;
  for_each_in_shard({0, num_tokens()}, [&](const Shard& shard, Range part) {
    for (uint64_t token = part.start; token < part.end();) {
      const auto [block, next] = shard.block_of(token);
      const std::pair here(&shard, block);
      if (std::exchange(last, here) != here) starts.push_back(position + token - part.start);
      token = next;
    }
    position += part.count;
  });
  starts.push_back(num_tokens());
  return starts;
}

std::vector<uint64_t> Corpus::file_starts() const {
  if (is_one_file_) return {0, num_tokens()};
  std::vector<uint64_t> starts = token_starts_;
  for (uint64_t& start : starts) start = selection_ ? selection_->tokens_before(start) : start;
  return starts;
}

std::pair<size_t, uint64_t> Corpus::place_of(uint64_t position) const {
  require(position < num_tokens(), "past the end of the corpus");
  const uint64_t stored = stored_position(position);
  const size_t shard = interval_of(token_starts_, stored);
  return {shard, stored - token_starts_[shard]};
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

void Corpus::advise_loss_masks(Reader& reader, Range tokens) const {
  if (!has_loss_masks_) return;
  for_each_in_shard(tokens, [&](const Shard& shard, Range part) {
    for (const auto& mask : shard.loss_masks()) mask->advise(reader, part);
  });
}

void Corpus::advise_index_at(Reader& reader, uint64_t position) const {
  const auto [number, token] = place_of(position);
  const Shard& shard = (*shards_)[number];
  if (!shard.file().is_nearby()) shard.advise_index(reader, shard.document_near(token), 1);
}

void Corpus::advise_index(Reader& reader, Range documents) const {
  const auto is_far = [](const Shard& shard) { return !shard.file().is_nearby(); };
  if (std::none_of(shards_->begin(), shards_->end(), is_far)) return;
  for_each_excerpt(documents, [&](const Selection::Excerpt& excerpt, Range part) {
    const Range stored{excerpt.stored_document + part.start - excerpt.documents.start, part.count};
    for_each_shard(document_starts_, stored, [&](size_t number, Range in_shard) {
      const Shard& shard = (*shards_)[number];
      if (is_far(shard)) shard.advise_index(reader, in_shard.start, in_shard.count);
    });
  });
}

Range Corpus::document(Reader& reader, uint64_t number) const {
  uint64_t starts[2];
  document_starts(reader, {number, 1}, starts);
  return {starts[0], starts[1] - starts[0]};
}

void Corpus::document_starts(Reader& reader, Range documents, uint64_t* out) const {
  require(has_index_ && documents.count > 0, "needs an index and at least one document");
  for_each_excerpt(documents, [&](const Selection::Excerpt& excerpt, Range part) {
    const Range stored{excerpt.stored_document + part.start - excerpt.documents.start, part.count};
    for_each_shard(document_starts_, stored, [&](size_t number, Range in_shard) {
      const Shard& shard = (*shards_)[number];
      shard.document_starts(reader, in_shard.start, in_shard.count, out);
      const uint64_t skipped = token_starts_[number] - excerpt.stored_token;
      if (out[0] + skipped > excerpt.tokens.count ||
          out[in_shard.count] + skipped > excerpt.tokens.count) {
        shard.throw_bad_index(in_shard.start);
      }
      const uint64_t shift = skipped + excerpt.tokens.start;
      for (uint64_t i = 0; shift && i <= in_shard.count; ++i) out[i] += shift;
      out += in_shard.count;
    });
  });
}

uint64_t Corpus::document_at(Reader& reader, uint64_t position) const {
  require(has_index_, "needs an index");
  const auto [shard, token] = place_of(position);
  const uint64_t found = (*shards_)[shard].document_at(reader, token);
  const uint64_t stored = document_starts_[shard] + found;
  if (stored >= document_starts_[shard + 1]) (*shards_)[shard].throw_bad_index(found);
  if (!selection_) return stored;
  const Selection::Excerpt excerpt = (*selection_)[selection_->excerpt_of_token(position)];
  const uint64_t within = stored - excerpt.stored_document;
  if (within >= excerpt.documents.count) (*shards_)[shard].throw_bad_index(found);
  return excerpt.documents.start + within;
}

void Corpus::stored_numbers(Range documents, uint64_t* out) const {
  for_each_excerpt(documents, [&](const Selection::Excerpt& excerpt, Range part) {
    std::iota(out, out + part.count,
              excerpt.stored_document + part.start - excerpt.documents.start);
    out += part.count;
  });
}

std::vector<uint64_t> Corpus::numbers_of(uint64_t stored_document) const {
  require(has_index_ && stored_document < document_starts_.back(), "there is no such document");
  return selection_ ? selection_->numbers_of(stored_document) : std::vector{stored_document};
}

Corpus Corpus::with_selection(std::shared_ptr<const Selection> selection, bool as_one_file) const {
  require(selection->num_tokens() <= INT64_MAX, "too many tokens");
  Corpus view = *this;
  view.selection_ = std::move(selection);
  view.is_one_file_ = as_one_file;
  return view;
}

void Corpus::throw_bad_index(uint64_t document) const {
  stored_numbers({document, 1}, &document);
  const size_t shard = interval_of(document_starts_, document);
  (*shards_)[shard].throw_bad_index(document - document_starts_[shard]);
}

void Corpus::find_document_starts(Reader& reader, Range tokens, const void* copied,
                                  uint32_t copied_width, std::vector<uint64_t>& found) const {
  require(has_index_ || separator_, "document boundaries need an index or a separator");
  Range part{tokens.start, 0};
  for_each_in_shard(tokens, [&](const Shard& shard, Range in_shard) {
    part = {part.end(), in_shard.count};
    if (part.start > tokens.start) found.push_back(part.start);
    if (shard.has_index()) {
      return find_indexed_starts(reader, shard, in_shard, part.start - in_shard.start, found);
    }
    const auto on_separator = [&](uint64_t index) {
      const uint64_t start = part.start + index + !separator_->comes_first;
      if (start > part.start && start < part.end()) found.push_back(start);
    };
    if (!copied) return for_each_place_of(reader, separator_->id, part, on_separator);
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

void Corpus::find_ends(size_t shard, const Poll& poll,
                       const std::function<void(const std::vector<uint64_t>&)>& found) const {
  require(shard < shards_->size() && !selection_, "there is no such shard");
  constexpr uint64_t kScansAhead = 8;
  const uint64_t first = token_starts_[shard], end = token_starts_[shard + 1];
  std::vector<uint64_t> ends;
  for (uint64_t start = first, advised = first; start < end; start += kScanTokens) {
    poll();
    Reader reader;
    const uint64_t ahead = std::min(start + kScansAhead * kScanTokens, end);
    advise(reader, {advised, ahead - advised});
    advised = ahead;
    ends.clear();
    // One more token, to notice a document that starts exactly where the next scan does.
    find_document_starts(reader, {start, std::min(kScanTokens + 1, end - start)}, nullptr, 0, ends);
    if (end - start <= kScanTokens) ends.push_back(end);
    for (uint64_t& position : ends) position -= first;
    found(ends);
  }
}

Corpus Corpus::indexed(const Poll& poll) const {
  if (has_index_) return *this;
  std::vector<std::shared_ptr<Index>> indexes(shards_->size());
  for (size_t number = 0; number < indexes.size(); ++number) {
    if ((*shards_)[number].has_index()) continue;
    std::vector<uint64_t> ends;
    find_ends(number, poll,
              [&](const auto& more) { ends.insert(ends.end(), more.begin(), more.end()); });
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
