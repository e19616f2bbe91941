// Plain loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include <atomic>
#include <stdexcept>
#include <string>
#include <vector>

namespace torchshards {
namespace simd {

enum Level { kPortable, kAvx2 };
inline const char* const kLevelNames[] = {"portable", "avx2"};

inline Level best_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) return kAvx2;
#endif
  return kPortable;
}

inline std::atomic<Level> chosen{best_level()};

// `flatten` inlines all of `work`, so that its loops are vectorised for the wrapper's target.
#ifdef __x86_64__
template <class Work>
__attribute__((target("avx2"), flatten)) auto with_avx2(const Work& work) {
  return work();
}
#endif

}  // namespace simd

// Calls the version of work() that was compiled for the chosen instruction set.
template <class Work>
auto with_simd(const Work& work) {
#ifdef __x86_64__
  if (simd::chosen == simd::kAvx2) return simd::with_avx2(work);
#endif
  return work();
}

// The instruction sets that this CPU can run, best first. The best is used unless one is chosen.
inline std::vector<std::string> simd_levels() {
  std::vector<std::string> names;
  for (int level = simd::best_level(); level >= simd::kPortable; --level) {
    names.push_back(simd::kLevelNames[level]);
  }
  return names;
}

inline std::string simd_level() { return simd::kLevelNames[simd::chosen]; }

inline void set_simd_level(const std::string& name) {
  for (int level = simd::best_level(); level >= simd::kPortable; --level) {
    if (name == simd::kLevelNames[level])
      return simd::chosen.store(static_cast<simd::Level>(level));
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace torchshards
