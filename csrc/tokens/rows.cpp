#include "tokens/rows.h"

#include "base/errors.h"
#include "order/permute.h"

namespace torchshards {
namespace {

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

class ListedRows final : public Rows {
 public:
  ListedRows(std::shared_ptr<const Corpus> corpus, RowShape shape, std::vector<uint64_t> bounds)
      : Rows(std::move(corpus), shape), bounds_(std::move(bounds)) {
    require(!bounds_.empty() && bounds_.back() <= corpus_->num_tokens() &&
                std::adjacent_find(bounds_.begin(), bounds_.end(), std::greater_equal()) ==
                    bounds_.end(),
            "rows must lie in order within the corpus");
    size_ = bounds_.size() - 1;
  }

  NextToken locate(RowFinder&, const Draw& draw, std::vector<RowPart>& parts) const override {
    const uint64_t start = bounds_[draw.row], end = bounds_[draw.row + 1];
    const Range tokens{start, std::min<uint64_t>(end - start, shape_.length)};
    parts.push_back({tokens, true});
    return {tokens.end() < end ? tokens.end() : NextToken::kNone};
  }

  void find_rows_holding(Reader&, DocumentPlace, uint64_t, const Tracks*,
                         std::vector<uint64_t>&) const override {
    throw std::invalid_argument("a stream's documents have no numbers");
  }

  Blocks blocks(const Poll&) const override { return {{0, size_}}; }
  bool parts_span_documents() const override { return true; }

 private:
  const std::vector<uint64_t> bounds_;
};

// Rows that are made of whole documents or their parts. Documents' own rows are numbered first.
class PlannedRows : public Rows {
 public:
  PlannedRows(std::shared_ptr<const Corpus> corpus, RowShape shape, RowRule rule,
              std::shared_ptr<const File> plan)
      : Rows(std::move(corpus), shape),
        rule_(rule),
        plan_(std::move(plan), corpus_->num_documents()) {
    rule.validate();
    require(rule.length == shape.length, "the rule is for another length");
    require(!shape.predicts_across_splits || rule.overflow != RowRule::Overflow::kTruncate,
            "truncated documents are not split");
    size_ = plan_.num_own_rows() + plan_.num_bins();
    num_tokens_ = plan_.totals().tokens;
    lengths_hash_ = plan_.totals().lengths_hash;
    // A truncated document keeps its last token, as a second part.
    max_parts_ = rule.overflow == RowRule::Overflow::kPack
                     ? std::max<uint32_t>(1, static_cast<uint32_t>(plan_.totals().most_in_a_bin))
                     : 2;
    if (rule.pad_to_multiple > 1) max_parts_ *= 2;  // Each part's padding is staged like a part.
  }

  void find_rows_holding(Reader& reader, DocumentPlace document, uint64_t, const Tracks*,
                         std::vector<uint64_t>& rows) const override {
    const RowPlan::Bucket bucket = plan_.bucket_of_document(reader, document.number);
    uint64_t starts[RowPlan::kBucketSize + 1], first = bucket.first_row;
    corpus_->document_starts(reader, bucket.documents, starts);
    for (uint64_t i = 0; i < document.number - bucket.documents.start; ++i) {
      first += rule_.own_rows(starts[i + 1] - starts[i]);
    }
    for (uint64_t i = 0; i < rule_.own_rows(document.tokens.count); ++i) rows.push_back(first + i);
    if (const auto bin = plan_.bin_of(reader, document.number))
      rows.push_back(plan_.num_own_rows() + *bin);
  }

 protected:
  // The tokens from the start of a document's own row to the document's end.
  Range find_own_row(Reader& reader, uint64_t row) const {
    const RowPlan::Bucket bucket = plan_.bucket_of_row(reader, row);
    uint64_t starts[RowPlan::kBucketSize + 1];
    corpus_->document_starts(reader, bucket.documents, starts);
    row -= bucket.first_row;
    for (uint64_t i = 0; i < bucket.documents.count; ++i) {
      const uint64_t length = starts[i + 1] - starts[i], rows = rule_.own_rows(length);
      if (row < rows) return {starts[i] + row * shape_.length, length - row * shape_.length};
      row -= rows;
    }
    throw DataError("The document index changed while in use. Open the corpus again.");
  }

  // `rest` is what find_own_row() gave.
  NextToken next_after_own_row(Range rest) const {
    const bool has_next = shape_.predicts_across_splits && rest.count > shape_.length;
    return {has_next ? rest.start + shape_.length : NextToken::kNone};
  }

  // How many of the documents' own rows start before a token. Saved runs depend on which side the
  // rows of empty documents at that very token fall.
  uint64_t own_rows_before(Reader& reader, uint64_t position) const {
    const RowPlan::Bucket bucket =
        plan_.bucket_of_document(reader, corpus_->document_at(reader, position));
    uint64_t starts[RowPlan::kBucketSize + 1], rows = bucket.first_row;
    corpus_->document_starts(reader, bucket.documents, starts);
    for (uint64_t i = 0; i < bucket.documents.count && starts[i] < position; ++i) {
      rows += std::min(rule_.own_rows(starts[i + 1] - starts[i]),
                       (position - starts[i] - 1) / shape_.length + 1);
    }
    return rows;
  }

  const RowRule rule_;
  const RowPlan plan_;
};

class Padded final : public PlannedRows {
 public:
  using PlannedRows::PlannedRows;

  NextToken locate(RowFinder& finder, const Draw& draw,
                   std::vector<RowPart>& parts) const override {
    Reader& reader = finder.reader;
    const Range rest = find_own_row(reader, draw.row);
    const uint64_t last = rest.end() - 1;
    const bool keeps_eos = may_keep_eos(rest) && corpus_->token_at(reader, last) == eos_id();
    const uint64_t head = std::min<uint64_t>(rest.count, shape_.length) - keeps_eos;
    if (head) parts.push_back({{rest.start, head}, true});
    if (keeps_eos) parts.push_back({{last, 1}, head == 0});
    return next_after_own_row(rest);
  }

  NextToken outline(RowFinder& finder, const Draw& draw,
                    std::vector<RowPart>& parts) const override {
    const Range rest = find_own_row(finder.reader, draw.row);
    parts.push_back({{rest.start, std::min<uint64_t>(rest.count, shape_.length)}, true});
    if (may_keep_eos(rest)) parts.push_back({{rest.end() - 1, 1}, false});
    return next_after_own_row(rest);
  }

  Blocks blocks(const Poll& poll) const override {
    Reader reader;
    return blocks_in_order(*this, poll,
                           [&](uint64_t position) { return own_rows_before(reader, position); });
  }

 private:
  uint32_t eos_id() const { return corpus_->separator()->id; }

  bool may_keep_eos(Range document) const {
    return shape_.keeps_eos && rule_.overflow == RowRule::Overflow::kTruncate &&
           document.count > shape_.length && corpus_->separator() &&
           !corpus_->separator()->comes_first;
  }
};

class Packed final : public PlannedRows {
 public:
  using PlannedRows::PlannedRows;

  NextToken locate(RowFinder& finder, const Draw& draw,
                   std::vector<RowPart>& parts) const override {
    Reader& reader = finder.reader;
    if (draw.row < plan_.num_own_rows()) {
      const Range rest = find_own_row(reader, draw.row);
      parts.push_back({{rest.start, shape_.length}, true});
      return next_after_own_row(rest);
    }
    const uint64_t first = plan_.read_bin(reader, draw.row - plan_.num_own_rows(), finder.bin);
    for (const uint16_t number : finder.bin) {
      const Range document = corpus_->document(reader, first + number);
      const uint64_t remainder = document.count % shape_.length;
      const auto padding = static_cast<uint32_t>(rule_.padded(remainder) - remainder);
      if (remainder)
        parts.push_back({{document.end() - remainder, remainder}, true, false, padding});
    }
    return {};
  }

  // A block is a whole group. A bin takes documents from all over its group, so a smaller block
  // would touch just as much of the files.
  Blocks blocks(const Poll&) const override {
    Blocks blocks;
    for (size_t group = 0; group < plan_.num_groups(); ++group) {
      const Range own = plan_.own_rows_of(group), bins = plan_.bins_of(group);
      blocks.push_back({own.start, own.count, plan_.num_own_rows() + bins.start, bins.count});
      if (blocks.back().size() == 0) blocks.pop_back();
    }
    return blocks;
  }
};

}  // namespace

uint32_t Prompt::length(uint64_t epoch_key, uint64_t row, uint32_t row_length) const {
  const uint32_t cap = row_length - std::min(row_length, min_completion);
  const uint32_t highest = is_drawn_within_row ? std::min(longest, cap) : longest;
  uint32_t drawn = shortest;
  if (highest > shortest) {
    constexpr uint64_t kStream = 0x70726F6D7074;  // "prompt", to differ from the shuffle's keys
    const uint64_t random = derive_key(derive_key(epoch_key, kStream), row);
    drawn += static_cast<uint32_t>(below(uint64_t{highest} - shortest + 1, random));
  }
  return std::min(drawn, cap);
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

std::shared_ptr<Rows> make_listed_rows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                       std::vector<uint64_t> bounds) {
  return std::make_shared<ListedRows>(std::move(corpus), shape, std::move(bounds));
}

std::shared_ptr<Rows> make_planned_rows(std::shared_ptr<const Corpus> corpus, RowShape shape,
                                        RowRule rule, std::shared_ptr<const File> plan) {
  if (rule.overflow == RowRule::Overflow::kPack) {
    return std::make_shared<Packed>(std::move(corpus), shape, rule, std::move(plan));
  }
  return std::make_shared<Padded>(std::move(corpus), shape, rule, std::move(plan));
}

}  // namespace torchshards
