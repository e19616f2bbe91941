// Where one file's documents start. An index on disk is read in place, and never copied.
#pragma once

#include "base/intervals.h"
#include "io/reader.h"

namespace torchshards {

class Index {
 public:
  virtual ~Index() = default;

  const std::string& name() const { return name_; }
  uint64_t size() const { return size_; }  // in documents

  // Writes `count + 1` positions: the start of each document from `first` on, then the last's end.
  // The caller checks that they ascend.
  virtual void starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const = 0;
  // The last document that starts at or before `position`. A search may begin at `guess`.
  virtual uint64_t document_at(Reader& reader, uint64_t position, uint64_t guess) const = 0;
  // Says that these documents are going to be looked up.
  virtual void advise(Reader&, uint64_t /*first*/, uint64_t /*count*/) const {}

 protected:
  Index(std::string name, uint64_t size) : name_(std::move(name)), size_(size) {}

 private:
  std::string name_;
  uint64_t size_;
};

// Indexes that list each document's exclusive end in tokens, in a file of uint64 or in memory.
// `entries` are the part of the file that is this index.
std::shared_ptr<Index> make_ends_index(std::shared_ptr<const File> ends,
                                       std::optional<Range> entries = {});
std::shared_ptr<Index> make_listed_index(std::string name, std::vector<uint64_t> ends);

// Megatron's index: int32 lengths in tokens and int64 starts in bytes, for each sequence.
// Document k consists of sequences [table[k], table[k + 1]). Without a table, it is sequence k.
struct SequenceTables {
  uint64_t sequences, documents;
  uint64_t lengths_at, starts_at, table_at;  // byte offsets; table_at is 0 without a table
  uint32_t token_width;
};
std::shared_ptr<Index> make_sequence_index(std::shared_ptr<const File> file, SequenceTables tables);

}  // namespace torchshards
