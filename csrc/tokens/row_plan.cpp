#include "tokens/row_plan.h"

#include "base/errors.h"
#include "tokens/rows.h"

namespace torchshards {
namespace {

constexpr uint64_t kGroupSize = BestFit::kGroupSize;
constexpr uint64_t kBucketsInGroup = kGroupSize / RowPlan::kBucketSize;

// Gives the lengths of the group of documents that starts at `first`.
void read_lengths(const Corpus& corpus, uint64_t first, std::vector<uint64_t>& lengths) {
  constexpr uint64_t kGroupsAhead = 4;
  const uint64_t left = corpus.num_documents() - first, count = std::min(kGroupSize, left);
  Reader reader;
  if (first / kGroupSize % kGroupsAhead == 0) {
    corpus.advise_index(reader, {first, std::min(2 * kGroupsAhead * kGroupSize, left)});
  }
  lengths.resize(count + 1);
  corpus.document_starts(reader, {first, count}, lengths.data());
  for (uint64_t i = 0; i < count; ++i) lengths[i] = lengths[i + 1] - lengths[i];
  lengths.pop_back();
}

void copy_bytes(Reader& reader, const File& file, uint64_t offset, uint64_t size, void* out) {
  reader.read(file, offset, size, [&](const uint8_t* bytes) { std::memcpy(out, bytes, size); });
}

}  // namespace

void RowRule::validate() const {
  require(length > 0 && length <= kMaxRowLength, "row length out of range");
  require(pad_to_multiple > 0 && length % pad_to_multiple == 0, "the multiple must divide a row");
  require(max_documents > 0, "a row must have room for a document");
}

void write_row_plan(const Corpus& corpus, RowRule rule, const Poll& poll, const WriteBytes& write) {
  constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  rule.validate();
  const bool packs = rule.overflow == RowRule::Overflow::kPack;
  RowPlan::Totals totals{corpus.num_documents(), 0, 0, 0};
  std::vector<RowPlan::GroupEntry> groups;
  uint64_t own_rows = 0, bins = 0, written = 0;
  const auto write_table = [&](const auto& table) {
    write(table.data(), table.size() * sizeof table[0]);
    written += table.size() * sizeof table[0];
  };

  BestFit packer(packs ? rule.length : 1, rule.max_documents);
  std::vector<uint64_t> lengths, bucket_starts;
  std::vector<uint32_t> remainders;
  for (uint64_t first = 0; first < corpus.num_documents(); first += kGroupSize) {
    poll();
    groups.push_back({own_rows, bins, written, 0});
    read_lengths(corpus, first, lengths);
    bucket_starts.clear();
    remainders.resize(lengths.size());
    for (size_t i = 0; i < lengths.size(); ++i) {
      if (i % RowPlan::kBucketSize == 0) bucket_starts.push_back(own_rows);
      const uint64_t length = lengths[i], rows = rule.own_rows(length);
      own_rows += rows;
      remainders[i] = static_cast<uint32_t>(rule.padded(length - rows * rule.length));
      totals.tokens += packs ? length : std::min(length, rows * rule.length);
      totals.lengths_hash = (totals.lengths_hash + length) * kOddMultiplier;
    }
    write_table(bucket_starts);
    if (!packs) continue;
    std::vector<uint16_t> documents, bin_starts;
    packer.pack(remainders, documents, bin_starts);
    groups.back().packed_documents = documents.size();
    bins += bin_starts.size();
    // The next group's uint64 must be aligned.
    while ((bin_starts.size() + documents.size()) % 4) documents.push_back(0);
    write_table(bin_starts);
    write_table(documents);
  }
  groups.push_back({own_rows, bins, written, 0});
  write_table(groups);
  totals.most_in_a_bin = packer.most_items_in_a_bin();
  write(&totals, sizeof totals);
}

RowPlan::RowPlan(std::shared_ptr<const File> file, uint64_t documents)
    : file_(std::move(file)), groups_((documents + kGroupSize - 1) / kGroupSize + 1) {
  const uint64_t entry_bytes = groups_.size() * sizeof(GroupEntry);
  require(file_ && file_->size() >= entry_bytes + sizeof totals_, "this is no plan of the rows");
  const uint64_t entries_at = file_->size() - sizeof totals_ - entry_bytes;
  Reader reader;
  copy_bytes(reader, *file_, entries_at, entry_bytes, groups_.data());
  copy_bytes(reader, *file_, entries_at + entry_bytes, sizeof totals_, &totals_);
  require(totals_.documents == documents && groups_.back().offset == entries_at,
          "the plan is of other documents");
  for (const GroupEntry& group : groups_) {
    first_own_rows_.push_back(group.first_own_row);
    first_bins_.push_back(group.first_bin);
  }
}

uint64_t RowPlan::num_buckets_in(size_t group) const {
  return (std::min(kGroupSize, totals_.documents - group * kGroupSize) - 1) / kBucketSize + 1;
}

RowPlan::Bucket RowPlan::bucket(uint64_t number, uint64_t first_row) const {
  const uint64_t first = number * kBucketSize;
  return {{first, std::min(kBucketSize, totals_.documents - first)}, first_row};
}

RowPlan::Bucket RowPlan::bucket_of_row(Reader& reader, uint64_t own_row) const {
  const size_t group = interval_of(first_own_rows_.data(), num_groups(), own_row);
  const uint64_t buckets = num_buckets_in(group);
  uint64_t number = 0, first_row = 0;
  reader.read(*file_, groups_[group].offset, 8 * buckets, [&](const uint8_t* bytes) {
    const auto* first_rows = reinterpret_cast<const uint64_t*>(bytes);
    number = interval_of(first_rows, buckets, own_row);
    first_row = first_rows[number];
  });
  return bucket(group * kBucketsInGroup + number, first_row);
}

RowPlan::Bucket RowPlan::bucket_of_document(Reader& reader, uint64_t document) const {
  require(document < totals_.documents, "there is no such document");
  const uint64_t number = document / kBucketSize;
  uint64_t first_row = 0;
  copy_bytes(reader, *file_, groups_[document / kGroupSize].offset + number % kBucketsInGroup * 8,
             8, &first_row);
  return bucket(number, first_row);
}

void RowPlan::read_packing(Reader& reader, size_t group, Range entries, uint16_t* out) const {
  copy_bytes(reader, *file_, groups_[group].offset + 8 * num_buckets_in(group) + 2 * entries.start,
             2 * entries.count, out);
}

uint64_t RowPlan::read_bin(Reader& reader, uint64_t bin, std::vector<uint16_t>& documents) const {
  const size_t group = interval_of(first_bins_.data(), num_groups(), bin);
  const Range bins = bins_of(group);
  uint16_t starts[2] = {};  // After the last bin's start comes a document, which is not used.
  read_packing(reader, group, {bin - bins.start, 2}, starts);
  const uint64_t end = bin + 1 < bins.end() ? starts[1] : groups_[group].packed_documents;
  documents.resize(end - starts[0]);
  read_packing(reader, group, {bins.count + starts[0], documents.size()}, documents.data());
  return group * kGroupSize;
}

std::optional<uint64_t> RowPlan::bin_of(Reader& reader, uint64_t document) const {
  require(document < totals_.documents, "there is no such document");
  const size_t group = document / kGroupSize;
  const Range bins = bins_of(group);
  std::vector<uint16_t> tables(bins.count + groups_[group].packed_documents);
  read_packing(reader, group, {0, tables.size()}, tables.data());
  const auto documents = tables.begin() + bins.count;
  const auto found = std::find(documents, tables.end(), document % kGroupSize);
  if (found == tables.end()) return std::nullopt;
  return bins.start +
         (std::upper_bound(tables.begin(), documents, found - documents) - tables.begin()) - 1;
}

}  // namespace torchshards
