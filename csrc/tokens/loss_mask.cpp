#include "tokens/loss_mask.h"

#include <cstring>

#include "base/errors.h"
#include "base/simd.h"

namespace torchshards {
namespace {

std::vector<uint64_t> running_totals(const std::vector<uint64_t>& counts) {
  std::vector<uint64_t> totals{0};
  for (const uint64_t count : counts) totals.push_back(totals.back() + count);
  return totals;
}

// Up to 64 bits from bit `shift` on, which is under 8. Only `size` bytes may be read.
uint64_t load_bits(const uint8_t* bytes, uint64_t size, uint32_t shift) {
  uint64_t low = 0;
  if (size > 8) {
    std::memcpy(&low, bytes, 8);
    return low >> shift | uint64_t{bytes[8]} << 1 << (63 - shift);
  }
  for (uint64_t i = 0; i < size; ++i) low |= uint64_t{bytes[i]} << 8 * i;
  return low >> shift;
}

// A bit for each of up to 64 items. They become a byte each first, since compilers vectorise that.
template <class Item, bool kAreLabels>
uint64_t bits_of_items(const uint8_t* bytes, uint64_t count) {
  uint8_t is_set[64] = {};
  const auto fill = [&](uint64_t items) {
    for (uint64_t i = 0; i < items; ++i) {
      Item item;
      std::memcpy(&item, bytes + i * sizeof item, sizeof item);
      is_set[i] = kAreLabels ? item >= 0 : item != 0;
    }
  };
  count == 64 ? fill(64) : fill(count);
  uint64_t bits = 0;
  for (int group = 0; group < 8; ++group) {
    uint64_t eight;
    std::memcpy(&eight, is_set + 8 * group, 8);
    bits |= (eight * 0x0102040810204080 >> 56) << 8 * group;  // gathers each byte's lowest bit
  }
  return bits;
}

// bits_at(done, count) gives the flags of up to 64 tokens.
template <class BitsAt>
void clear_bits(uint64_t count, uint64_t* words, uint64_t first, BitsAt&& bits_at) {
  const uint64_t shift = first % 64;
  uint64_t carried = 0;
  words += first / 64;
  for (uint64_t done = 0; done < count; done += 64) {
    const uint64_t taken = std::min<uint64_t>(64, count - done);
    const uint64_t unset = ~bits_at(done, taken) & UINT64_MAX >> (64 - taken);
    *words++ &= ~(unset << shift | carried);
    carried = unset >> 1 >> (63 - shift);
  }
  *words &= ~carried;
}

}  // namespace

LossMask::LossMask(std::shared_ptr<const File> file, uint32_t item_bits, bool are_labels,
                   std::vector<uint64_t> run_bits, const std::vector<uint64_t>& run_tokens)
    : file_(std::move(file)),
      item_bits_(item_bits),
      are_labels_(are_labels),
      run_bits_(std::move(run_bits)),
      starts_(running_totals(run_tokens)) {
  require(file_ && run_bits_.size() == run_tokens.size(), "a mask needs a file and its runs");
  require(item_bits == 1 ? !are_labels : item_bits >= 8 && 64 % item_bits == 0,
          "a mask's items have 1, 8, 16, 32 or 64 bits");
  const uint64_t file_bits = 8 * file_->size();
  uint64_t reached = 0;
  for (size_t run = 0; run < run_bits_.size(); ++run) {
    const uint64_t start = run_bits_[run];
    if (start < reached || start > file_bits || run_tokens[run] > (file_bits - start) / item_bits ||
        (item_bits > 1 && start % 8)) {
      throw DataError(name() + ": does not hold the loss mask described for it. Restore the file.");
    }
    reached = start + run_tokens[run] * item_bits;
  }
}

void LossMask::advise(Reader& reader, Range tokens) const {
  for_each_extent(tokens, [&](Extent extent) {
    const Range bytes = bytes_of(extent);
    reader.advise(*file_, bytes.start, bytes.count);
  });
}

void LossMask::clear_unset(Reader& reader, Extent extent, uint64_t* words, uint64_t first) const {
  const Range range = bytes_of(extent);
  reader.read(*file_, range.start, range.count, [&](const uint8_t* bytes) {
    if (item_bits_ == 1) {
      return clear_bits(extent.count, words, first, [&](uint64_t done, uint64_t) {
        return load_bits(bytes + done / 8, range.count - done / 8, extent.first_bit % 8);
      });
    }
    const auto clear_items = [&](auto zero) {
      using Item = decltype(zero);
      clear_bits(extent.count, words, first, [&](uint64_t done, uint64_t count) {
        const uint8_t* items = bytes + done * sizeof(Item);
        return are_labels_ ? bits_of_items<Item, true>(items, count)
                           : bits_of_items<Item, false>(items, count);
      });
    };
    with_simd([&] {
      item_bits_ == 8    ? clear_items(int8_t{})
      : item_bits_ == 16 ? clear_items(int16_t{})
      : item_bits_ == 32 ? clear_items(int32_t{})
                         : clear_items(int64_t{});
    });
  });
}

}  // namespace torchshards
