// Working memory that operations keep from one call to the next.
#pragma once

#include <cstdint>
#include <vector>

namespace pdspec {

// Floats that are aligned to a cache line.
class Buffer {
 public:
  float* at_least(int64_t count) {
    const size_t needed = count / 16 + 1;
    if (lines_.size() < needed) lines_.resize(needed + needed / 4);
    return lines_.data()->values;
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

// This thread's scratch floats.
inline float* scratch(int64_t count) {
  thread_local Buffer buffer;
  return buffer.at_least(count);
}

}  // namespace pdspec
