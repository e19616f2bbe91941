#include "rows.h"

#include "errors.h"
#include "pack.h"
#include "permute.h"

namespace torchshards {
namespace {

// Calls visit(lengths) for each group of consecutive documents, so that memory stays bounded.
template <class Visit>
void for_each_group(const Corpus& corpus, const Poll& poll, Visit&& visit) {
  std::vector<uint64_t> lengths;
  for (uint64_t first = 0; first < corpus.num_documents(); first += BestFit::kGroupSize) {
    poll();
    const uint64_t count = std::min<uint64_t>(BestFit::kGroupSize, corpus.num_documents() - first);
    lengths.resize(count + 1);
    Reader reader;
    corpus.document_starts(reader, {first, count}, lengths.data());
    for (uint64_t i = 0; i < count; ++i) lengths[i] = lengths[i + 1] - lengths[i];
    lengths.pop_back();
    visit(lengths);
  }
}

// Finds a row's document when each document gives some number of rows. It keeps one running total
// for every block of documents, and reads the block's lengths again at each look-up.
class RowsPerDocument {
 public:
  uint64_t size() const { return size_; }

  void add(uint64_t rows) {
    if (documents_++ % kBlock == 0) block_starts_.push_back(size_);
    size_ += rows;
  }

  // The document from the row's start on, where its rows are `stride` tokens apart.
  template <class CountRows>
  Range find(Reader& reader, const Corpus& corpus, uint64_t row, uint64_t stride,
             CountRows&& count_rows) const {
    const size_t block = interval_of(block_starts_, row);
    const uint64_t count = std::min(kBlock, documents_ - block * kBlock);
    uint64_t starts[kBlock + 1];
    corpus.document_starts(reader, {block * kBlock, count}, starts);
    row -= block_starts_[block];
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t length = starts[i + 1] - starts[i], rows = count_rows(length);
      if (row < rows) return {starts[i] + row * stride, length - row * stride};
      row -= rows;
    }
    throw DataError("The document index changed while in use. Open the corpus again.");
  }

 private:
  static constexpr uint64_t kBlock = 32;
  std::vector<uint64_t> block_starts_;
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

  bool locate(Reader&, uint64_t row, std::vector<Piece>& pieces) const override {
    const size_t file = interval_of(first_rows_, row);
    const Range tokens{file_starts_[file] + (row - first_rows_[file]) * shape_.length,
                       shape_.length};
    pieces.push_back({tokens, true});
    return tokens.end() < file_starts_[file + 1];
  }

  bool pieces_span_documents() const override { return true; }

 private:
  std::vector<uint64_t> file_starts_, first_rows_;
};

class Padded final : public Rows {
 public:
  Padded(std::shared_ptr<const Corpus> corpus, RowShape shape, bool split, uint64_t min_length,
         const Poll& poll)
      : Rows(std::move(corpus), shape), split_(split), min_length_(min_length) {
    for_each_group(*corpus_, poll, [&](const std::vector<uint64_t>& lengths) {
      for (const uint64_t length : lengths) {
        const uint64_t rows = count_rows(length);
        index_.add(rows);
        num_tokens_ += std::min(length, rows * shape_.length);
      }
    });
    size_ = index_.size();
    max_pieces_ = 2;
  }

  bool locate(Reader& reader, uint64_t row, std::vector<Piece>& pieces) const override {
    const Range rest = find(reader, row);
    const uint64_t last = rest.end() - 1;
    const bool keeps_eos = may_keep_eos(rest) && corpus_->token_at(reader, last) == eos_id();
    const uint64_t head = std::min<uint64_t>(rest.count, shape_.length) - keeps_eos;
    if (head) pieces.push_back({{rest.start, head}, true});
    if (keeps_eos) pieces.push_back({{last, 1}, head == 0});
    return false;
  }

  bool outline(Reader& reader, uint64_t row, std::vector<Piece>& pieces) const override {
    const Range rest = find(reader, row);
    pieces.push_back({{rest.start, std::min<uint64_t>(rest.count, shape_.length)}, true});
    if (may_keep_eos(rest)) pieces.push_back({{rest.end() - 1, 1}, false});
    return false;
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

// First the full rows that long documents give, then bins of what is left of every document.
class Packed final : public Rows {
 public:
  Packed(std::shared_ptr<const Corpus> corpus, RowShape shape, const Poll& poll)
      : Rows(std::move(corpus), shape) {
    BestFit packer(shape.length);
    std::vector<uint32_t> remainders;
    for_each_group(*corpus_, poll, [&](const std::vector<uint64_t>& lengths) {
      remainders.clear();
      for (const uint64_t length : lengths) {
        const uint64_t rows = count_full_rows(length);
        full_rows_.add(rows);
        remainders.push_back(static_cast<uint32_t>(length - rows * shape.length));
      }
      Group& group = groups_.emplace_back();
      packer.pack(remainders, group.documents, group.bin_starts);
      group.bin_starts.shrink_to_fit();
      max_pieces_ = std::max(max_pieces_, packer.most_items_in_a_bin());
      first_bins_.push_back(size_);
      size_ += group.bin_starts.size();
    });
    size_ += full_rows_.size();
    num_tokens_ = corpus_->num_tokens();
  }

  bool locate(Reader& reader, uint64_t row, std::vector<Piece>& pieces) const override {
    if (row < full_rows_.size()) {
      const Range rest = full_rows_.find(reader, *corpus_, row, shape_.length,
                                         [this](uint64_t size) { return count_full_rows(size); });
      pieces.push_back({{rest.start, shape_.length}, true});
      return false;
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
      if (remainder) pieces.push_back({{document.end() - remainder, remainder}, true});
    }
    return false;
  }

 private:
  struct Group {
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
    constexpr uint64_t kStream = 0x70726F6D7074;  // "prompt": apart from the shuffle's keys
    const uint64_t random = derive_key(derive_key(epoch_key, kStream), row);
    drawn += static_cast<uint32_t>(uint128{random} * (uint64_t{longest} - shortest + 1) >> 64);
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
