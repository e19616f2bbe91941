// Finds the documents that hold some ids, or some bytes however they were divided into tokens.
#pragma once

#include <string>

#include "tokens/corpus.h"

namespace torchshards {

class Search {
 public:
  virtual ~Search() = default;

  // Those of `documents` that hold what is sought, in order. Any threads may call it at once.
  std::vector<uint64_t> run(const Corpus& corpus, Range documents) const;

 protected:
  // Appends the index of each document that holds it. `starts` ends with the last one's end.
  virtual void run_group(Reader& reader, const Corpus& corpus, const std::vector<uint64_t>& starts,
                         std::vector<uint64_t>& found) const = 0;
};

// It scans for `ids[anchor]`, which should be the rarest of them.
std::shared_ptr<Search> search_for_ids(std::vector<uint32_t> ids, size_t anchor);

// `pieces` has the bytes of each id.
std::shared_ptr<Search> search_for_bytes(std::string bytes, std::vector<std::string> pieces);

}  // namespace torchshards
