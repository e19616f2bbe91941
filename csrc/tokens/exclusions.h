// The documents of a source whose tokens are served as padding, by their place in the files.
#pragma once

#include "base/errors.h"
#include "tokens/corpus.h"

namespace torchshards {

class Exclusions {
 public:
  // `corpus` has all the stored documents, with an index. The numbers must ascend.
  Exclusions(const Corpus& corpus, const std::vector<uint64_t>& documents)
      : edges_(edges_of(corpus, documents)) {}

  // A look-up has two cache misses. See Shard::prefetch_runs() for the rounds.
  void prefetch_edges(uint64_t stored_token, bool first_round) const {
    if (!edges_.is_listed()) return;
    first_round ? edges_.prefetch_near(stored_token)
                : edges_.prefetch_from(edges_.near(stored_token));
  }

  bool holds(uint64_t stored_token) const { return edges_.last_up_to(stored_token) % 2; }

  // Calls visit(count, is_excluded) for consecutive parts of the tokens. Each excluded document has
  // a part of its own, so that a row keeps its segments.
  template <class Visit>
  void for_each_part(Range stored, Visit&& visit) const {
    uint64_t at = stored.start;
    for (size_t i = edges_.last_up_to(at); at < stored.end(); ++i) {
      const uint64_t end =
          i + 1 < edges_.size() ? std::min(edges_[i + 1], stored.end()) : stored.end();
      if (end > at) visit(end - at, i % 2 == 1);
      at = end;
    }
  }

 private:
  // 0, the start and the end of each document, and a number after them all.
  static std::vector<uint64_t> edges_of(const Corpus& corpus,
                                        const std::vector<uint64_t>& numbers) {
    require(!corpus.selection(), "documents are numbered among all that are stored");
    Reader reader;
    std::vector<uint64_t> edges{0};
    for (size_t i = 0; i < numbers.size(); ++i) {
      require(i == 0 || numbers[i - 1] < numbers[i], "the documents must ascend");
      const Range tokens = corpus.document(reader, numbers[i]);
      if (tokens.start < edges.back()) corpus.throw_bad_index(numbers[i]);
      edges.insert(edges.end(), {tokens.start, tokens.end()});
    }
    edges.push_back(corpus.num_tokens() + 1);
    return edges;
  }

  SortedNumbers edges_;
};

}  // namespace torchshards
