#include "tokens/search.h"

#include "base/errors.h"

namespace torchshards {
namespace {

class IdSearch final : public Search {
 public:
  IdSearch(std::vector<uint32_t> ids, size_t anchor) : ids_(std::move(ids)), anchor_(anchor) {
    require(anchor < ids_.size(), "the anchor must be one of the ids");
  }

 private:
  void run_group(Reader& reader, const Corpus& corpus, const std::vector<uint64_t>& starts,
                 std::vector<uint64_t>& found) const override {
    std::vector<uint32_t> candidate(ids_.size());
    size_t document = 0;
    uint64_t settled_until = 0;
    const Range tokens{starts[0], starts.back() - starts[0]};
    corpus.for_each_place_of(reader, ids_[anchor_], tokens, [&](uint64_t index) {
      const uint64_t position = tokens.start + index;
      if (position < settled_until) return;
      while (starts[document + 1] <= position) ++document;
      const Range place{position - anchor_, ids_.size()};
      if (position < starts[document] + anchor_ || place.end() > starts[document + 1]) return;
      if (ids_.size() > 1) {
        corpus.copy(reader, place, candidate.data(), sizeof(uint32_t));
        if (candidate != ids_) return;
      }
      found.push_back(document);
      settled_until = starts[document + 1];
    });
  }

  const std::vector<uint32_t> ids_;
  const size_t anchor_;
};

// The Knuth-Morris-Pratt search, over the bytes of each document's tokens. Its state is how many
// bytes have matched. That is nearly always 0, and then one look-up passes over a whole token.
class ByteSearch final : public Search {
 public:
  ByteSearch(std::string bytes, std::vector<std::string> pieces)
      : bytes_(std::move(bytes)), pieces_(std::move(pieces)), shorter_match_(bytes_.size()) {
    require(!bytes_.empty() && bytes_.size() < UINT32_MAX, "the text's length is out of range");
    for (size_t i = 1; i + 1 < bytes_.size(); ++i) {
      shorter_match_[i + 1] = after_byte(shorter_match_[i], bytes_[i]);
    }
    for (const std::string& piece : pieces_) from_start_.push_back(after_piece(0, piece));
  }

 private:
  uint32_t after_byte(uint32_t matched, char byte) const {
    while (matched > 0 && bytes_[matched] != byte) matched = shorter_match_[matched];
    return matched + (bytes_[matched] == byte);
  }

  uint32_t after_piece(uint32_t matched, const std::string& piece) const {
    for (size_t i = 0; i < piece.size() && matched < bytes_.size(); ++i) {
      matched = after_byte(matched, piece[i]);
    }
    return matched;
  }

  void run_group(Reader& reader, const Corpus& corpus, const std::vector<uint64_t>& starts,
                 std::vector<uint64_t>& found) const override {
    constexpr uint64_t kTokensAtOnce = 4096;
    uint32_t ids[kTokensAtOnce];
    Range copied{0, 0};
    for (size_t document = 0; document + 1 < starts.size(); ++document) {
      uint32_t matched = 0;
      for (uint64_t at = starts[document]; at < starts[document + 1] && matched < bytes_.size();) {
        if (at >= copied.end()) {
          copied = {at, std::min(kTokensAtOnce, starts.back() - at)};
          corpus.copy(reader, copied, ids, sizeof(uint32_t));
        }
        const uint64_t count = std::min(copied.end(), starts[document + 1]) - at;
        matched = after_tokens(matched, ids + (at - copied.start), count);
        at += count;
      }
      if (matched == bytes_.size()) found.push_back(document);
    }
  }

  uint32_t after_tokens(uint32_t matched, const uint32_t* ids, uint64_t count) const {
    const size_t known = pieces_.size();
    for (uint64_t i = 0; i < count && matched < bytes_.size(); ++i) {
      if (matched) {
        matched = ids[i] < known ? after_piece(matched, pieces_[ids[i]]) : 0;
        continue;
      }
      while (i < count && (ids[i] >= known || from_start_[ids[i]] == 0)) ++i;
      if (i < count) matched = from_start_[ids[i]];
    }
    return matched;
  }

  const std::string bytes_;
  const std::vector<std::string> pieces_;
  std::vector<uint32_t> shorter_match_;  // the state to try when the next byte does not fit
  std::vector<uint32_t> from_start_;     // the state after each id, if nothing had matched
};

}  // namespace

std::vector<uint64_t> Search::run(const Corpus& corpus, Range documents) const {
  require(documents.count > 0 && documents.count <= corpus.num_documents(), "no such documents");
  Reader reader;
  std::vector<uint64_t> starts(documents.count + 1), found;
  corpus.document_starts(reader, documents, starts.data());
  corpus.advise(reader, {starts[0], starts.back() - starts[0]});
  run_group(reader, corpus, starts, found);
  for (uint64_t& number : found) number += documents.start;
  return found;
}

std::shared_ptr<Search> search_for_ids(std::vector<uint32_t> ids, size_t anchor) {
  return std::make_shared<IdSearch>(std::move(ids), anchor);
}

std::shared_ptr<Search> search_for_bytes(std::string bytes, std::vector<std::string> pieces) {
  return std::make_shared<ByteSearch>(std::move(bytes), std::move(pieces));
}

}  // namespace torchshards
