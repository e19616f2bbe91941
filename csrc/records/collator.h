// Padded batches of a record cache's fields.
#pragma once

#include "pipeline/collator.h"

namespace torchshards {

struct RecordTable {
  struct Entry {
    int64_t key;
    uint32_t shard;
    uint32_t checksum;  // that the index has for the record; unused if all are packed
    uint64_t offset, size;
  };
  std::vector<std::string> paths;  // by shard
  std::vector<Entry> rows;
  // Python unpacks the records that are compressed or NPZ: piece n is row n.
  Pieces unpacked;
  bool all_packed;
};

// A field that every record must have, with this type and number of dimensions.
struct WantedField {
  std::string name, dtype;  // an empty dtype for text
  uint32_t item_bytes, dimensions;
  std::string pad;      // one item
  uint64_t pad_length;  // of the first dimension, or 0 for the batch's longest
};

// One entry of a batch of records.
struct RecordOutput {
  enum class Content { kValues, kLengths, kKeys, kRowIds, kSourceIds };

  std::string name;
  Content content;
  size_t field;  // whose values or lengths it holds, as a place among the wanted fields
};

Request record_request(std::vector<std::shared_ptr<const RecordTable>> sources, size_t batch_size,
                       std::vector<WantedField> fields, std::vector<RecordOutput> outputs,
                       uint64_t decode_ahead_bytes);

}  // namespace torchshards
