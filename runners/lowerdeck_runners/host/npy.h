// Reads and writes NumPy's .npy files. Errors are thrown as std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

struct Array {
  std::string type;  // NumPy's kind and size, such as "f4"
  std::vector<int32_t> shape;
  std::vector<uint8_t> data;  // row-major and little-endian

  size_t item_size() const { return std::stoul(type.substr(1)); }
};

Array read_npy(const std::string& path);
void write_npy(const std::string& path, const Array& array);

// A copy whose axis i is the array's axis order[i].
Array transposed(const Array& array, const std::vector<size_t>& order);
