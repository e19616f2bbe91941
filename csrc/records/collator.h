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
  // Python unpacks the records that are compressed, NPZ or remote: piece n is row n.
  Pieces unpacked;
  bool all_packed;
};

// A field that every record must have, with this type and number of dimensions.
struct WantedField {
  std::string name, dtype;  // an empty dtype for text
  uint32_t item_bytes, dimensions;
  std::string pad;  // one item
  // The sizes of its first dimensions. Those that are 0 or left out take the batch's largest.
  std::vector<uint64_t> pad_shape;
  // Beside other rows, a batch of fillers alone has this shape for each, so that it fits theirs.
  std::vector<uint64_t> usual_shape = {};
};

// One entry of a batch of records.
struct RecordOutput {
  enum class Content { kValues, kLengths, kShapes, kKeys, kRowIds, kSourceIds };

  std::string name;
  Content content;
  size_t field;  // whose values or sizes it holds, as a place among the wanted fields
};

// The batches of `rows`, with the outputs of their records after their own. Record n of a source
// belongs to its row n. For batches of records alone, `rows` has nothing but a batch size.
Request record_request(Request rows, std::vector<std::shared_ptr<const RecordTable>> sources,
                       std::vector<WantedField> fields, std::vector<RecordOutput> outputs,
                       uint64_t decode_ahead_bytes);

}  // namespace torchshards
