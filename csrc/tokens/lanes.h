// The shuffled documents of one lane of an epoch, and the lanes that readers keep at hand.
// order/strips.h says which tokens a lane has. Saved runs depend on the order within it.
#pragma once

#include <map>
#include <mutex>
#include <tuple>

#include "order/strips.h"
#include "tokens/corpus.h"

namespace torchshards {

// Each strip's documents are shuffled, and the two strips give them by turns, in proportion to
// their numbers. The edges of a strip cut documents, and each part counts as a document here.
class Lane {
 public:
  // It reads the strips' part of the index. Files that have none are searched for separators.
  Lane(Reader& reader, const Corpus& corpus, const Strips& strips, uint64_t key, uint64_t number);

  size_t bytes() const { return documents_.size() * sizeof(Document) + guide_.size() * 4; }

  // Finding a token takes two look-ups, and the second depends on the first.
  void prefetch_guide(uint64_t token) const { prefetch(&guide_[token >> kGuideBits]); }
  void prefetch_documents(uint64_t token) const {
    const Document* first = &documents_[guide_[token >> kGuideBits]];
    prefetch(first);
    prefetch(std::min(first + 7, &documents_.back()));
  }

  // Calls visit(range of the corpus) for each document's part of a range of the lane.
  template <class Visit>
  void for_each_part(Range range, Visit&& visit) const {
    const uint32_t* guide = &guide_[range.start >> kGuideBits];
    const Document* document = &documents_[guide[0]];
    for (uint32_t left = guide[1] - guide[0] + 1; left > 1; left -= left / 2) {
      document += document[left / 2].start <= range.start ? left / 2 : 0;
    }
    for (uint64_t at = range.start; at < range.end(); ++document) {
      const uint64_t end = std::min<uint64_t>(document[1].start, range.end());
      visit(Range{in_corpus(document->in_strips) + (at - document->start), end - at});
      at = end;
    }
  }

  // The reverse: where a token of the corpus is in the lane, with the rest of its document's part.
  Range place_of(uint64_t position) const {
    for (size_t i = 0; i + 1 < documents_.size(); ++i) {
      const uint64_t within = position - in_corpus(documents_[i].in_strips);
      const uint64_t length = documents_[i + 1].start - documents_[i].start;
      if (within < length) return {documents_[i].start + within, length - within};
    }
    throw std::invalid_argument("the token is in another lane");
  }

 private:
  static constexpr int kGuideBits = 11;

  // Where it starts in the shuffled lane, and in the two strips laid end to end.
  struct Document {
    uint32_t start, in_strips;
  };

  uint64_t in_corpus(uint64_t in_strips) const {
    const bool is_second = in_strips >= strips_[0].count;
    const uint64_t position = strips_[is_second].start + in_strips - is_second * strips_[0].count;
    return position < corpus_tokens_ ? position : position - corpus_tokens_;
  }

  std::array<Range, 2> strips_;
  uint64_t corpus_tokens_;
  std::vector<Document> documents_;  // A sentinel ends them.
  std::vector<uint32_t> guide_;      // the document at every 2^kGuideBits-th token
};

// Calls visit(range) for a strip, or for its two parts if it wraps round the corpus's end.
template <class Visit>
void for_each_unwrapped(const Corpus& corpus, Range strip, Visit&& visit) {
  const uint64_t count = std::min(strip.count, corpus.num_tokens() - strip.start);
  if (count) visit(Range{strip.start, count});
  if (count < strip.count) visit(Range{0, strip.count - count});
}

struct LaneId {
  uint32_t source;
  uint64_t key, number;

  auto tied() const { return std::tie(source, key, number); }
  bool operator==(const LaneId& other) const { return tied() == other.tied(); }
  bool operator<(const LaneId& other) const { return tied() < other.tied(); }
};

// Lets the threads of one pipeline share lanes. A lane lasts as long as some thread keeps it.
// It has locks, so a forked child needs a new one.
class SharedLanes {
 public:
  // Once the lanes that are kept take `most_bytes`, any other is made again for each of its rows.
  explicit SharedLanes(size_t most_bytes = size_t{1} << 30) : most_bytes_(most_bytes) {}

  // Gives null if no thread has the lane and `make` is empty.
  std::shared_ptr<const Lane> get(const LaneId& id, const std::function<Lane()>& make);
  bool is_full() const { return bytes_ > most_bytes_; }

 private:
  struct Entry;

  const size_t most_bytes_;
  std::atomic<size_t> bytes_{0};
  std::mutex mutex_;
  std::map<LaneId, std::weak_ptr<Entry>> entries_;
  size_t prune_at_size_ = 0;
};

// The lanes that one thread keeps, and finds again with no lock.
class KeptLanes {
 public:
  explicit KeptLanes(std::shared_ptr<SharedLanes> shared) : shared_(std::move(shared)) {}

  // Each slot of a source keeps its last two lanes, because reading and looking ahead may be in
  // different ones. The result lasts until the next call.
  const Lane* find(const LaneId& id, uint32_t slot) const {
    if (id.source >= slots_.size() || slot >= slots_[id.source].size()) return nullptr;
    for (const Kept& kept : slots_[id.source][slot]) {
      if (kept.number == id.number && kept.key == id.key && kept.lane) return kept.lane.get();
    }
    return nullptr;
  }

  // For a lane that find() lacks. See SharedLanes::get().
  const Lane* add(const LaneId& id, uint32_t slot, const std::function<Lane()>& make);

 private:
  struct Kept {
    uint64_t key = 0, number = 0;
    std::shared_ptr<const Lane> lane;
  };

  std::shared_ptr<SharedLanes> shared_;  // first, since lanes tell it when they are freed
  std::vector<std::vector<std::array<Kept, 2>>> slots_;
  std::shared_ptr<const Lane> latest_;
};

}  // namespace torchshards
