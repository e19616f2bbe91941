// Describes the batches of tokens that a caller asks for, and the memory that they take.
#pragma once

#include "tokens/exclusions.h"
#include "tokens/fields.h"
#include "tokens/rows.h"

namespace torchshards {

// The rows that batches are drawn from: one source, or those of a mixture.
struct Sources {
  // Reading an id above a source's largest is an error. If `largest` is empty, every id is
  // accepted. Only sources with rows of `row_length` can be drawn. 0 stands for the first one's.
  explicit Sources(std::vector<std::shared_ptr<const Rows>> all, std::vector<uint32_t> largest = {},
                   uint32_t row_length = 0);

  // Copies part of one source's corpus, making each token `token_bytes` wide.
  void copy_narrow(size_t source, Range tokens, void* out) const;

  std::vector<std::shared_ptr<const Rows>> rows;
  std::vector<uint32_t> largest_ids;
  std::vector<uint64_t> token_starts;  // where each corpus would start if all were laid end to end
  uint32_t length = 0, token_bytes = 2, trim_to_multiple = 1;
  uint32_t max_parts = 1;
  bool has_windows = false, has_listed_runs = false, has_loss_masks = false;
};

// Which batches to make of some sources.
struct TokenSpec {
  std::shared_ptr<const Sources> sources;
  uint32_t batch_size = 0;
  std::array<bool, kFieldCount> fields = {};
  bool mask_boundaries = false;
  bool trim = true;  // whether a batch may be narrower than `length`, if its rows allow that
  // The expand step is given all corpora, so spans point into those and no token is staged.
  bool resident = false;
  uint64_t fetch_ahead_bytes = 0;  // of remote files' pieces; 0 if there are none
  // Which sources are read from disk in whole chunks: none, or a flag for each. `chunk_memory` is
  // how many bytes of chunks are taken to stay in the page cache.
  std::vector<bool> in_chunks = {};
  uint64_t chunk_memory = 0;
  // If it is not 0, cu_seqlens is padded to this many segments, and max_seqlen is the row length.
  uint32_t max_segments = 0;
  std::shared_ptr<SharedLanes> lanes = std::make_shared<SharedLanes>();
  std::vector<std::shared_ptr<const Exclusions>> exclusions = {};  // none, or one or null a source

  void validate() const;
  bool needs_boundaries() const;
  bool needs_targets() const {
    return fields[kTargets] || fields[kLossMask] || fields[kNumTargets];
  }
  bool needs_flags() const {
    return sources->has_loss_masks && (needs_targets() || fields[kLabels]);
  }
  size_t elements() const { return size_t{batch_size} * sources->length; }
  size_t max_token_bytes() const;
  size_t max_spans() const;
  // What a field, or a narrow batch with its tables, takes unless documents are unusually short.
  size_t usual_field_bytes(Field field) const;
  size_t usual_narrow_bytes() const;
  size_t usual_spans() const;
};

// Where the tables lie in a slot, in bytes. The tokens come first.
struct TableOffsets {
  size_t rows, spans, segment_starts, flags, end;
};

TableOffsets lay_out(size_t token_bytes, size_t rows, size_t spans, size_t segment_starts,
                     size_t flag_words);

}  // namespace torchshards
