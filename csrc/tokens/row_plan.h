// The plan of padded or packed rows: which documents each row holds.
//
// Making one reads every document's length, so a plan is plain bytes that can be stored once and
// read in place by every rank. Documents are planned in groups of BestFit::kGroupSize. The bytes
// are each group's tables, then a GroupEntry for each group and one more, and then the Totals.
// Change kRowPlanVersion with anything that changes those bytes.
#pragma once

#include "tokens/corpus.h"
#include "tokens/pack.h"

namespace torchshards {

constexpr int kRowPlanVersion = 1;

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// How documents become rows. A document's own rows hold nothing else. With kPack, what those leave
// of each document is packed into bins, and each bin is one more row.
struct RowRule {
  enum class Overflow { kTruncate, kSplit, kPack };

  uint32_t length;
  Overflow overflow;
  uint64_t min_length = 0;  // Shorter documents have no rows of their own.
  // These two are for bins.
  uint32_t pad_to_multiple = 1, max_documents = UINT32_MAX;

  void validate() const;
  uint64_t padded(uint64_t tokens) const {
    if (pad_to_multiple == 1) return tokens;  // saves a division for each document
    return round_up(tokens, pad_to_multiple);
  }

  uint64_t own_rows(uint64_t tokens) const {
    if (tokens < min_length) return 0;
    if (tokens < length) return overflow != Overflow::kPack;  // most need no division
    if (overflow == Overflow::kTruncate) return 1;
    return (tokens + (overflow == Overflow::kSplit ? length - 1 : 0)) / length;
  }
};

void write_row_plan(const Corpus& corpus, RowRule rule, const Poll& poll, const WriteBytes& write);

class RowPlan {
 public:
  // The plan stores the first own row of each bucket of documents. A look-up reads that bucket's
  // lengths again.
  static constexpr uint64_t kBucketSize = 32;

  struct Totals {
    uint64_t documents, tokens;  // the tokens are those in rows, without padding
    uint64_t lengths_hash, most_in_a_bin;
  };
  // A group's tables are a uint64 first row for each bucket, a uint16 for where each bin starts in
  // the next table, and each bin's documents as uint16 numbers within the group.
  struct GroupEntry {
    uint64_t first_own_row, first_bin, offset, packed_documents;
  };

  RowPlan(std::shared_ptr<const File> file, uint64_t documents);

  const Totals& totals() const { return totals_; }
  size_t num_groups() const { return groups_.size() - 1; }
  uint64_t num_own_rows() const { return first_own_rows_.back(); }
  uint64_t num_bins() const { return first_bins_.back(); }
  Range own_rows_of(size_t group) const { return between(first_own_rows_, group); }
  Range bins_of(size_t group) const { return between(first_bins_, group); }

  struct Bucket {
    Range documents;
    uint64_t first_row;
  };
  Bucket bucket_of_row(Reader& reader, uint64_t own_row) const;
  Bucket bucket_of_document(Reader& reader, uint64_t document) const;

  // Gives the number of the first document of the bin's group, which `documents` count from.
  uint64_t read_bin(Reader& reader, uint64_t bin, std::vector<uint16_t>& documents) const;
  std::optional<uint64_t> bin_of(Reader& reader, uint64_t document) const;

 private:
  static Range between(const std::vector<uint64_t>& starts, size_t i) {
    return {starts[i], starts[i + 1] - starts[i]};
  }
  uint64_t num_buckets_in(size_t group) const;
  Bucket bucket(uint64_t number, uint64_t first_row) const;
  // Copies part of a group's two tables of uint16, which count as one here.
  void read_packing(Reader& reader, size_t group, Range entries, uint16_t* out) const;

  std::shared_ptr<const File> file_;
  Totals totals_;
  std::vector<GroupEntry> groups_;
  std::vector<uint64_t> first_own_rows_, first_bins_;  // from `groups_`, for a faster search
};

}  // namespace torchshards
