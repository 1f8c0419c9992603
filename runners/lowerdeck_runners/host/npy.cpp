#include "npy.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>
#include <numeric>
#include <sstream>
#include <stdexcept>

namespace {

const std::string kMagic = "\x93NUMPY";

// The text between `open` and `close` that follows a key of the header's dictionary.
std::string field(const std::string& header, const std::string& key, char open, char close) {
  const size_t start = header.find(open, header.find(':', header.find("'" + key + "'")));
  const size_t end = start == std::string::npos ? start : header.find(close, start + 1);
  if (end == std::string::npos) throw std::runtime_error("its header has no " + key);
  return header.substr(start + 1, end - start - 1);
}

Array parse(const std::string& file) {
  if (file.size() < 12 || file.compare(0, kMagic.size(), kMagic) != 0) {
    throw std::runtime_error("it is not a .npy file");
  }
  const size_t start = file[6] == 1 ? 10 : 12;
  size_t length = 0;
  for (size_t at = start; at-- > 8;) length = length << 8 | static_cast<uint8_t>(file[at]);
  if (length > file.size() - start) throw std::runtime_error("it is truncated");
  const std::string header = file.substr(start, length);

  const std::string descr = field(header, "descr", '\'', '\'');
  if (descr.size() != 3 || !std::strchr("biuf", descr[1]) || !std::strchr("1248", descr[2])) {
    throw std::runtime_error("its dtype " + descr + " is not a plain number");
  }
  Array array{descr.substr(1), {}, {}};
  std::string sizes = field(header, "shape", '(', ')');
  std::replace(sizes.begin(), sizes.end(), ',', ' ');
  std::istringstream numbers(sizes);
  double bytes = array.item_size();
  for (int32_t size; numbers >> size && size >= 0; bytes *= size) array.shape.push_back(size);
  if (!numbers.eof() || bytes != file.size() - start - length) {
    throw std::runtime_error("it is truncated, or its shape does not match its data");
  }
  array.data.assign(file.begin() + start + length, file.end());

  for (size_t at = 0; descr[0] == '>' && at < array.data.size(); at += array.item_size()) {
    std::reverse(&array.data[at], &array.data[at] + array.item_size());
  }
  if (header.find("'fortran_order': True") == std::string::npos) return array;
  std::reverse(array.shape.begin(), array.shape.end());
  std::vector<size_t> order(array.shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return transposed(array, order);
}

}  // namespace

Array read_npy(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  try {
    if (!stream) throw std::runtime_error(std::strerror(errno));
    return parse(std::string(std::istreambuf_iterator<char>(stream), {}));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot read " + path + ": " + error.what());
  }
}

void write_npy(const std::string& path, const Array& array) {
  std::string header = "{'descr': '<" + array.type + "', 'fortran_order': False, 'shape': (";
  for (int32_t size : array.shape) header += std::to_string(size) + ", ";
  header += "), }";
  // The data starts at a multiple of 64 bytes.
  header += std::string(63 - (10 + header.size()) % 64, ' ') + '\n';
  std::ofstream stream(path, std::ios::binary);
  stream << kMagic << '\1' << '\0' << char(header.size()) << char(header.size() >> 8) << header;
  stream.write(reinterpret_cast<const char*>(array.data.data()), array.data.size());
  if (!stream.flush()) throw std::runtime_error("cannot write " + path + ": " + std::strerror(errno));
}

Array transposed(const Array& array, const std::vector<size_t>& order) {
  const size_t item = array.item_size(), rank = order.size();
  std::vector<size_t> strides(rank, item);
  for (size_t axis = rank; axis-- > 1;) strides[axis - 1] = strides[axis] * array.shape[axis];
  Array result = array;
  for (size_t axis = 0; axis < rank; ++axis) result.shape[axis] = array.shape[order[axis]];
  for (size_t index = 0; index < array.data.size() / item; ++index) {
    size_t from = 0, rest = index;
    for (size_t axis = rank; axis-- > 0; rest /= result.shape[axis]) {
      from += rest % result.shape[axis] * strides[order[axis]];
    }
    std::memcpy(&result.data[index * item], &array.data[from], item);
  }
  return result;
}
