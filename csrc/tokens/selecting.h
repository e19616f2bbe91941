// Makes a view of some of a corpus's documents. No token is read or copied.
#pragma once

#include "tokens/corpus.h"

namespace torchshards {

// With `as_one_file`, windows run on where the view's documents pass from one file to another.
// A view that does not keep the stored order needs it. `counts` may be null, for one each.
Corpus select_ranges(const Corpus& corpus, const uint64_t* firsts, const uint64_t* counts,
                     size_t size, bool as_one_file, const Poll& poll);

// `is_kept` has a byte for each document. The view counts as one file.
Corpus select_mask(const Corpus& corpus, const uint8_t* is_kept, const Poll& poll);

// A hash of which documents a view has and where they are stored. Saved states hold it.
std::array<uint64_t, 2> hash_of(const Selection& selection);

}  // namespace torchshards
