// What can be known of rows without reading their tokens: where they lie, and what they cost.
#pragma once

#include "order/mixture.h"
#include "tokens/token_spec.h"

namespace torchshards {

// Advises the finder's reader of all that these rows need.
void advise_rows(const TokenSpec& spec, RowFinder& finder, const Draws& draws);

// The work of attention within documents: for each row, the sum of its segments' squared lengths.
std::vector<uint64_t> attention_costs(const Sources& sources, RowFinder& finder,
                                      const Draws& draws);

}  // namespace torchshards
