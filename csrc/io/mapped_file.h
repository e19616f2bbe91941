// Process-wide limits on the files that make_mapped_file() keeps mapped.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchshards {

// How many files may stay mapped. A lower budget takes effect when the next file is mapped.
size_t mapping_budget();
void set_mapping_budget(size_t mappings);

// How many mappings have been evicted so far. An evicted file is unmapped only once every Reader
// has let go of it, so readers watch this count.
uint64_t mapping_evictions();

// Page tables grow with the data that is touched, and only munmap frees them. Reader threads report
// their page faults here. When the tables have grown too much, every mapping is evicted.
void note_page_faults(uint64_t count);

}  // namespace torchshards
