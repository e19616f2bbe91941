// One file's tokens and document ends, numbered from 0 wherever they lie in the file.
//
// Some formats put headers between their tokens. A run is a sequence of tokens with nothing between
// them. An extent is the part of one run that a read needs, so it is one range of bytes.
#pragma once

#include "tokens/index.h"
#include "tokens/loss_mask.h"
#include "tokens/token_type.h"
#include "tokens/zero_check.h"

namespace torchshards {

class Shard {
 public:
  // Run i is `run_tokens[i]` tokens from byte `run_offsets[i]`. `index` may be null.
  // The block shuffle keeps the rows that start in each `block_bytes` of the file together.
  Shard(std::shared_ptr<const File> file, TokenType type, std::vector<uint64_t> run_offsets,
        const std::vector<uint64_t>& run_tokens, std::shared_ptr<const Index> index,
        uint64_t block_bytes = 8 << 20);

  Shard with_index(std::shared_ptr<const Index> index) const;
  // From now on, runs of zeros are served only if the file has this checksum. See zero_check.h.
  void set_sha256(std::string sha256, ZeroCheck::Tally intact_bytes);

  // A token counts in the loss if every mask of its shard has it set.
  void add_loss_mask(std::shared_ptr<const LossMask> mask);

  const std::vector<std::shared_ptr<const LossMask>>& loss_masks() const { return loss_masks_; }
  const File& file() const { return *file_; }
  const std::string& name() const { return file_->name(); }
  TokenType type() const { return type_; }
  uint64_t num_tokens() const { return num_tokens_; }
  bool has_index() const { return index_ != nullptr; }
  uint64_t num_documents() const { return index_ ? index_->size() : 0; }

  // Calls visit(byte offset, token count) for each extent of tokens [start, start + count).
  template <class Visit>
  void for_each_extent(uint64_t start, uint64_t count, Visit&& visit) const {
    if (start > num_tokens_ || count > num_tokens_ - start) throw_bad_index(0);
    if (!runs_) return visit(offset_ + start * type_.width, count);
    for (size_t run = runs_->starts.last_up_to(start); count > 0; ++run) {
      const uint64_t taken = std::min(count, runs_->starts[run + 1] - start);
      if (taken) visit(runs_->offsets[run] + (start - runs_->starts[run]) * type_.width, taken);
      start += taken;
      count -= taken;
    }
  }

  // If runs differ in length, finding a token takes two table look-ups, and the second depends on
  // the first. To overlap their cache misses, call prefetch_runs() for all of a step's rows with
  // `first_round`, and then for all of them again without.
  bool has_listed_runs() const { return runs_ && runs_->starts.is_listed(); }
  void prefetch_runs(uint64_t position, bool first_round) const {
    if (!has_listed_runs()) return;
    if (first_round) return runs_->starts.prefetch_near(position);
    const size_t run = runs_->starts.near(position);
    runs_->starts.prefetch_from(run);
    runs_->offsets.prefetch_from(run);
  }

  // Whether these `count` tokens of `mapping` may have been zeroed by damage. If so, they must be
  // read with copy(), which checks the file.
  bool may_be_zeroed(const Mapping& mapping, const uint8_t* tokens, uint64_t count) const {
    const auto is_in_run = [&](uint64_t offset) {
      return ZeroCheck::is_in_run(tokens + offset, mapping.data, mapping.data + mapping.size);
    };
    return zero_check_ && ZeroCheck::any_probe(count * type_.width, type_.width, is_in_run) &&
           !zero_check_->is_trusted();
  }

  // Copies an extent of `count` tokens from byte `offset`, making each `out_width` bytes wide.
  void copy(Reader& reader, uint64_t offset, uint64_t count, void* out, uint32_t out_width) const;

  // Writes the index of each token of an extent that equals `id`, and gives how many there are.
  // The extent has at most 65,536 tokens, and `places` has room for all of them.
  size_t find(Reader& reader, uint64_t offset, uint64_t count, uint32_t id, uint16_t* places) const;

  // The number of the shuffle block that holds a token, and the first token after that block.
  std::pair<uint64_t, uint64_t> block_of(uint64_t position) const;

  // Writes `count + 1` positions: the start of each document from `first` on, then the last's end.
  void document_starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const;
  // The document that holds token `position`.
  uint64_t document_at(Reader& reader, uint64_t position) const;
  uint64_t document_near(uint64_t position) const;  // a guess, which reads nothing
  void advise_index(Reader& reader, uint64_t first, uint64_t count) const;

  [[noreturn]] void throw_bad_index(uint64_t document) const;

 private:
  struct Runs {
    SortedNumbers offsets, starts;
  };

  // Calls use(bytes) for an extent, and throws if damage has zeroed any of it.
  template <class Use>
  void read(Reader& reader, uint64_t offset, uint64_t count, Use&& use) const;
  void check_zeros(Reader& reader, uint64_t offset, uint64_t size) const;

  std::shared_ptr<const File> file_;
  std::shared_ptr<const ZeroCheck> zero_check_;  // null where there is no checksum
  std::shared_ptr<const Index> index_;
  std::shared_ptr<const Runs> runs_;  // null for a single run, which starts at `offset_`
  TokenType type_;
  uint64_t offset_ = 0, num_tokens_ = 0, block_bytes_;
  std::vector<std::shared_ptr<const LossMask>> loss_masks_;
};

}  // namespace torchshards
