#include "tokens/lanes.h"

namespace torchshards {
namespace {

struct StripDocument {
  uint32_t in_strips, length;
};

// `first` is where the strip starts when the lane's strips are laid end to end.
std::vector<StripDocument> shuffled_documents(Reader& reader, const Corpus& corpus, Range strip,
                                              uint32_t first, uint64_t key) {
  std::vector<StripDocument> documents;
  std::vector<uint64_t> ends;
  for_each_unwrapped(corpus, strip, [&](Range range) {
    ends.clear();
    corpus.read_document_starts(reader, range, ends);
    ends.push_back(range.end());
    documents.reserve(documents.size() + ends.size());
    uint64_t start = range.start;
    for (const uint64_t end : ends) {
      const auto length = static_cast<uint32_t>(end - start);
      documents.push_back({first, length});
      first += length;
      start = end;
    }
  });
  for (size_t i = 1; i < documents.size(); ++i) {  // the Fisher-Yates shuffle
    std::swap(documents[i], documents[below(i + 1, splitmix64(key + i))]);
  }
  return documents;
}

}  // namespace

Lane::Lane(Reader& reader, const Corpus& corpus, const Strips& strips, uint64_t key,
           uint64_t number)
    : strips_(strips.of_lane(key, number)), corpus_tokens_(corpus.num_tokens()) {
  constexpr uint64_t kDocumentStream = 0x646F63;  // "doc", to differ from the keys of strips
  const uint64_t lane_key = derive_key(derive_key(key, kDocumentStream), number);
  const auto second_start = static_cast<uint32_t>(strips_[0].count);
  const std::vector<StripDocument> sides[2] = {
      shuffled_documents(reader, corpus, strips_[0], 0, derive_key(lane_key, 0)),
      shuffled_documents(reader, corpus, strips_[1], second_start, derive_key(lane_key, 1))};

  // Taking turns keeps fewer neighbours than one shuffle of both would, if documents are long.
  const uint64_t counts[2] = {sides[0].size(), sides[1].size()};
  documents_.resize(counts[0] + counts[1] + 1);
  uint64_t taken[2] = {0, 0};
  uint32_t tokens = 0;
  for (size_t i = 0; i + 1 < documents_.size(); ++i) {
    const bool side = (2 * taken[0] + 1) * counts[1] > (2 * taken[1] + 1) * counts[0];
    const StripDocument& document = sides[side][taken[side]++];
    documents_[i] = {tokens, document.in_strips};
    tokens += document.length;
  }
  documents_.back() = {tokens, 0};

  guide_.resize((tokens >> kGuideBits) + 2);
  uint32_t document = 0;
  for (size_t i = 0; i < guide_.size(); ++i) {
    const uint64_t position = std::min<uint64_t>(i << kGuideBits, tokens - 1);
    while (documents_[document + 1].start <= position) ++document;
    guide_[i] = document;
  }
}

struct SharedLanes::Entry {
  explicit Entry(std::atomic<size_t>& all_bytes) : total(all_bytes) {}
  ~Entry() { total -= lane ? lane->bytes() : 0; }

  std::atomic<size_t>& total;
  std::mutex mutex;  // held while the lane is made, so that only one thread does that
  std::optional<Lane> lane;
};

std::shared_ptr<const Lane> SharedLanes::get(const LaneId& id, const std::function<Lane()>& make) {
  std::shared_ptr<Entry> entry;
  {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= prune_at_size_) {
      for (auto old = entries_.begin(); old != entries_.end();) {
        old = old->second.expired() ? entries_.erase(old) : std::next(old);
      }
      prune_at_size_ = 2 * entries_.size() + 64;
    }
    std::weak_ptr<Entry>& known = entries_[id];
    if (!(entry = known.lock())) known = entry = std::make_shared<Entry>(bytes_);
  }
  std::unique_lock lock(entry->mutex, std::defer_lock);
  if (make) {
    lock.lock();
  } else if (!lock.try_lock() || !entry->lane) {
    return nullptr;
  }
  if (!entry->lane) bytes_ += entry->lane.emplace(make()).bytes();
  return {entry, &*entry->lane};
}

const Lane* KeptLanes::add(const LaneId& id, uint32_t slot, const std::function<Lane()>& make) {
  latest_ = shared_->get(id, make);
  if (!latest_) return nullptr;
  if (id.source >= slots_.size()) slots_.resize(id.source + 1);
  if (slot >= slots_[id.source].size()) slots_[id.source].resize(slot + 1);
  auto& [newer, older] = slots_[id.source][slot];
  older = std::move(newer);
  if (shared_->is_full()) older = {};
  newer = {id.key, id.number, shared_->is_full() ? nullptr : latest_};
  return latest_.get();
}

}  // namespace torchshards
