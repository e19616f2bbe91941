#include "tokens/rows.h"

#include "base/errors.h"
#include "order/permute.h"
#include "tokens/pack.h"

namespace torchshards {
namespace {

// Calls visit(lengths) for each group of consecutive documents, so that memory stays bounded.
// Returns a hash of all the lengths.
template <class Visit>
uint64_t for_each_group(const Corpus& corpus, const Poll& poll, Visit&& visit) {
  constexpr uint64_t kGroupsAhead = 4;
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  uint64_t hash = 0;
  std::vector<uint64_t> lengths;
  for (uint64_t first = 0; first < corpus.num_documents(); first += BestFit::kGroupSize) {
    poll();
    const uint64_t count = std::min<uint64_t>(BestFit::kGroupSize, corpus.num_documents() - first);
    lengths.resize(count + 1);
    Reader reader;
    if (first / BestFit::kGroupSize % kGroupsAhead == 0) {
      const uint64_t ahead = 2 * kGroupsAhead * BestFit::kGroupSize;
      corpus.advise_index(reader, {first, std::min(ahead, corpus.num_documents() - first)});
    }
    corpus.document_starts(reader, {first, count}, lengths.data());
    for (uint64_t i = 0; i < count; ++i) {
      lengths[i] = lengths[i + 1] - lengths[i];
      hash = (hash + lengths[i]) * kOddMultiplier;
    }
    lengths.pop_back();
    visit(lengths);
  }
  return hash;
}

// The shuffle blocks of rows that are numbered in the order of their tokens.
// rows_before(position) counts those that start before that token.
template <class RowsBefore>
Blocks blocks_in_order(const Rows& rows, const Poll& poll, RowsBefore&& rows_before) {
  const std::vector<uint64_t> starts = rows.corpus().block_starts();
  Blocks blocks;
  uint64_t first = 0;
  for (size_t number = 1; first < rows.size(); ++number) {
    if (number % 4096 == 0) poll();
    const uint64_t end = number + 1 < starts.size()
                             ? std::clamp(rows_before(starts[number]), first, rows.size())
                             : rows.size();
    if (end > first) blocks.push_back({first, end - first});
    first = end;
  }
  return blocks;
}

// Finds a row's document when each document gives some number of rows. It keeps one running total
// for every bucket of documents, and reads that bucket's lengths again at each look-up.
class RowsPerDocument {
 public:
  uint64_t size() const { return size_; }

  void add(uint64_t rows) {
    if (documents_++ % kBucketSize == 0) bucket_starts_.push_back(size_);
    size_ += rows;
  }

  // The tokens from the row's start to its document's end. A document's rows are `stride` apart.
  template <class CountRows>
  Range find(Reader& reader, const Corpus& corpus, uint64_t row, uint64_t stride,
             CountRows&& count_rows) const {
    const size_t bucket = interval_of(bucket_starts_, row);
    const uint64_t count = std::min(kBucketSize, documents_ - bucket * kBucketSize);
    uint64_t starts[kBucketSize + 1];
    corpus.document_starts(reader, {bucket * kBucketSize, count}, starts);
    row -= bucket_starts_[bucket];
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t length = starts[i + 1] - starts[i], rows = count_rows(length);
      if (row < rows) return {starts[i] + row * stride, length - row * stride};
      row -= rows;
    }
    throw DataError("The document index changed while in use. Open the corpus again.");
  }

  template <class CountRows>
  uint64_t rows_before(Reader& reader, const Corpus& corpus, uint64_t position, uint64_t stride,
                       CountRows&& count_rows) const {
    const size_t bucket = corpus.document_at(reader, position) / kBucketSize;
    uint64_t starts[kBucketSize + 1], rows = bucket_starts_.at(bucket);
    const uint64_t count = std::min(kBucketSize, documents_ - bucket * kBucketSize);
    corpus.document_starts(reader, {bucket * kBucketSize, count}, starts);
    for (uint64_t i = 0; i < count && starts[i] < position; ++i) {
      rows +=
          std::min(count_rows(starts[i + 1] - starts[i]), (position - starts[i] - 1) / stride + 1);
    }
    return rows;
  }

  // Appends the rows of one document.
  template <class CountRows>
  void find_rows(Reader& reader, const Corpus& corpus, DocumentPlace document,
                 CountRows&& count_rows, std::vector<uint64_t>& rows) const {
    const uint64_t bucket = document.number / kBucketSize, before = document.number % kBucketSize;
    uint64_t starts[kBucketSize + 1], first = bucket_starts_.at(bucket);
    corpus.document_starts(reader, {bucket * kBucketSize, before + 1}, starts);
    for (uint64_t i = 0; i < before; ++i) first += count_rows(starts[i + 1] - starts[i]);
    for (uint64_t i = 0; i < count_rows(document.tokens.count); ++i) rows.push_back(first + i);
  }

 private:
  static constexpr uint64_t kBucketSize = 32;
  std::vector<uint64_t> bucket_starts_;
  uint64_t documents_ = 0, size_ = 0;
};

class Windows final : public Rows {
 public:
  Windows(std::shared_ptr<const Corpus> corpus, RowShape shape, bool across_files)
      : Rows(std::move(corpus), shape),
        file_starts_(across_files ? std::vector<uint64_t>{0, corpus_->num_tokens()}
                                  : corpus_->file_starts()) {
    for (size_t file = 0; file + 1 < file_starts_.size(); ++file) {
      first_rows_.push_back(size_);
      size_ += (file_starts_[file + 1] - file_starts_[file]) / shape.length;
    }
    num_tokens_ = size_ * shape.length;
  }

  NextToken locate(RowFinder&, const Draw& draw, std::vector<RowPart>& parts) const override {
    const uint64_t row = draw.row;
    const size_t file = interval_of(first_rows_, row);
    const Range tokens{file_starts_[file] + (row - first_rows_[file]) * shape_.length,
                       shape_.length};
    RowPart& part = parts.emplace_back();
    part.tokens.start = tokens.start, part.tokens.count = tokens.count;
    part.starts_document = true;
    return {tokens.end() < file_starts_[file + 1] ? tokens.end() : NextToken::kNone};
  }

  void find_rows_holding(Reader&, DocumentPlace document, uint64_t, const Tracks*,
                         std::vector<uint64_t>& rows) const override {
    const size_t file = interval_of(file_starts_, document.tokens.start);
    const uint64_t start = file_starts_[file], length = shape_.length;
    const uint64_t end = std::min((document.tokens.end() - start + length - 1) / length,
                                  (file_starts_[file + 1] - start) / length);
    for (uint64_t row = (document.tokens.start - start) / length; row < end; ++row) {
      rows.push_back(first_rows_[file] + row);
    }
  }

  Blocks blocks(const Poll& poll) const override {
    return blocks_in_order(*this, poll, [&](uint64_t position) {
      const size_t file = interval_of(file_starts_, position);
      const uint64_t start = file_starts_[file], length = shape_.length;
      return first_rows_[file] + std::min((position - start + length - 1) / length,
                                          (file_starts_[file + 1] - start) / length);
    });
  }

  bool parts_span_documents() const override { return true; }

 private:
  std::vector<uint64_t> file_starts_, first_rows_;
};

class Padded final : public Rows {
 public:
  Padded(std::shared_ptr<const Corpus> corpus, RowShape shape, bool split, uint64_t min_length,
         const Poll& poll)
      : Rows(std::move(corpus), shape), split_(split), min_length_(min_length) {
    lengths_hash_ = for_each_group(*corpus_, poll, [&](const std::vector<uint64_t>& lengths) {
      for (const uint64_t length : lengths) {
        const uint64_t rows = count_rows(length);
        index_.add(rows);
        num_tokens_ += std::min(length, rows * shape_.length);
      }
    });
    size_ = index_.size();
    max_parts_ = 2;
  }

  NextToken locate(RowFinder& finder, const Draw& draw,
                   std::vector<RowPart>& parts) const override {
    Reader& reader = finder.reader;
    const Range rest = find(reader, draw.row);
    const uint64_t last = rest.end() - 1;
    const bool keeps_eos = may_keep_eos(rest) && corpus_->token_at(reader, last) == eos_id();
    const uint64_t head = std::min<uint64_t>(rest.count, shape_.length) - keeps_eos;
    if (head) parts.push_back({{rest.start, head}, true});
    if (keeps_eos) parts.push_back({{last, 1}, head == 0});
    return {};
  }

  NextToken outline(RowFinder& finder, const Draw& draw,
                    std::vector<RowPart>& parts) const override {
    const Range rest = find(finder.reader, draw.row);
    parts.push_back({{rest.start, std::min<uint64_t>(rest.count, shape_.length)}, true});
    if (may_keep_eos(rest)) parts.push_back({{rest.end() - 1, 1}, false});
    return {};
  }

  void find_rows_holding(Reader& reader, DocumentPlace document, uint64_t, const Tracks*,
                         std::vector<uint64_t>& rows) const override {
    index_.find_rows(
        reader, *corpus_, document, [this](uint64_t length) { return count_rows(length); }, rows);
  }

  Blocks blocks(const Poll& poll) const override {
    Reader reader;
    return blocks_in_order(*this, poll, [&](uint64_t position) {
      return index_.rows_before(reader, *corpus_, position, shape_.length,
                                [this](uint64_t length) { return count_rows(length); });
    });
  }

 private:
  uint64_t count_rows(uint64_t length) const {
    if (length < min_length_) return 0;
    return split_ && length > shape_.length ? (length + shape_.length - 1) / shape_.length : 1;
  }

  Range find(Reader& reader, uint64_t row) const {
    return index_.find(reader, *corpus_, row, shape_.length,
                       [this](uint64_t length) { return count_rows(length); });
  }

  uint32_t eos_id() const { return corpus_->separator()->id; }

  bool may_keep_eos(Range document) const {
    return !split_ && document.count > shape_.length && corpus_->separator() &&
           !corpus_->separator()->comes_first;
  }

  bool split_;
  uint64_t min_length_;
  RowsPerDocument index_;
};

// Long documents give full rows, which are numbered first. What is left of every document is packed
// into bins, and each bin is one more row.
class Packed final : public Rows {
 public:
  Packed(std::shared_ptr<const Corpus> corpus, RowShape shape, const Poll& poll)
      : Rows(std::move(corpus), shape) {
    BestFit packer(shape.length);
    std::vector<uint32_t> remainders;
    lengths_hash_ = for_each_group(*corpus_, poll, [&](const std::vector<uint64_t>& lengths) {
      remainders.clear();
      const uint64_t first_full_row = full_rows_.size();
      for (const uint64_t length : lengths) {
        const uint64_t rows = count_full_rows(length);
        full_rows_.add(rows);
        remainders.push_back(static_cast<uint32_t>(length - rows * shape.length));
      }
      Group& group = groups_.emplace_back();
      group.full_rows = {first_full_row, full_rows_.size() - first_full_row};
      packer.pack(remainders, group.documents, group.bin_starts);
      group.bin_starts.shrink_to_fit();
      max_parts_ = std::max(max_parts_, packer.most_items_in_a_bin());
      first_bins_.push_back(size_);
      size_ += group.bin_starts.size();
    });
    size_ += full_rows_.size();
    num_tokens_ = corpus_->num_tokens();
  }

  NextToken locate(RowFinder& finder, const Draw& draw,
                   std::vector<RowPart>& parts) const override {
    Reader& reader = finder.reader;
    const uint64_t row = draw.row;
    if (row < full_rows_.size()) {
      const Range rest = full_rows_.find(reader, *corpus_, row, shape_.length,
                                         [this](uint64_t size) { return count_full_rows(size); });
      parts.push_back({{rest.start, shape_.length}, true});
      return {};
    }
    const size_t number = interval_of(first_bins_, row - full_rows_.size());
    const Group& group = groups_[number];
    const size_t bin = row - full_rows_.size() - first_bins_[number];
    const size_t end =
        bin + 1 < group.bin_starts.size() ? group.bin_starts[bin + 1] : group.documents.size();
    for (size_t i = group.bin_starts[bin]; i < end; ++i) {
      const Range document =
          corpus_->document(reader, number * BestFit::kGroupSize + group.documents[i]);
      const uint64_t remainder = document.count % shape_.length;
      if (remainder) parts.push_back({{document.end() - remainder, remainder}, true});
    }
    return {};
  }

  void find_rows_holding(Reader& reader, DocumentPlace document, uint64_t, const Tracks*,
                         std::vector<uint64_t>& rows) const override {
    full_rows_.find_rows(
        reader, *corpus_, document, [this](uint64_t size) { return count_full_rows(size); }, rows);
    const size_t number = document.number / BestFit::kGroupSize;
    const Group& group = groups_.at(number);
    const auto item = std::find(group.documents.begin(), group.documents.end(),
                                document.number % BestFit::kGroupSize);
    if (item == group.documents.end()) return;  // Full rows took all of it.
    const auto next_bin = std::upper_bound(group.bin_starts.begin(), group.bin_starts.end(),
                                           item - group.documents.begin());
    rows.push_back(full_rows_.size() + first_bins_[number] + (next_bin - group.bin_starts.begin()) -
                   1);
  }

  // A block is a whole group. A bin takes documents from all over its group, so a smaller block
  // would touch just as much of the files.
  Blocks blocks(const Poll&) const override {
    Blocks blocks;
    for (size_t number = 0; number < groups_.size(); ++number) {
      const Group& group = groups_[number];
      blocks.push_back({group.full_rows.start, group.full_rows.count,
                        full_rows_.size() + first_bins_[number], group.bin_starts.size()});
      if (blocks.back().size() == 0) blocks.pop_back();
    }
    return blocks;
  }

 private:
  struct Group {
    Range full_rows;
    std::vector<uint16_t> documents, bin_starts;
  };

  uint64_t count_full_rows(uint64_t length) const {
    return length < shape_.length ? 0 : length / shape_.length;  // most need no division
  }

  RowsPerDocument full_rows_;
  std::vector<Group> groups_;
  std::vector<uint64_t> first_bins_;
};

}  // namespace

uint32_t Prompt::length(uint64_t epoch_key, uint64_t row, uint32_t row_length) const {
  uint32_t drawn = shortest;
  if (longest > shortest) {
    constexpr uint64_t kStream = 0x70726F6D7074;  // "prompt", to differ from the shuffle's keys
    const uint64_t random = derive_key(derive_key(epoch_key, kStream), row);
    drawn += static_cast<uint32_t>(below(uint64_t{longest} - shortest + 1, random));
  }
  return std::min(drawn, row_length - std::min(row_length, min_completion));
}

Rows::Rows(std::shared_ptr<const Corpus> corpus, RowShape shape)
    : corpus_(std::move(corpus)), shape_(shape) {
  require(corpus_ != nullptr, "rows need a corpus");
  require(shape.length > 0 && shape.length <= kMaxRowLength, "row length out of range");
}

std::shared_ptr<Rows> make_windows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                   bool across_files) {
  return std::make_shared<Windows>(std::move(corpus), shape, across_files);
}

std::shared_ptr<Rows> make_padded(std::shared_ptr<const Corpus> corpus, RowShape shape, bool split,
                                  uint64_t min_length, const Poll& poll) {
  return std::make_shared<Padded>(std::move(corpus), shape, split, min_length, poll);
}

std::shared_ptr<Rows> make_packed(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                  const Poll& poll) {
  return std::make_shared<Packed>(std::move(corpus), shape, poll);
}

}  // namespace torchshards
