#include "exact.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace forerun::exact {
namespace {

// ln 2 in two parts; the first times any exponent is exact.
constexpr double kLn2High = 0x1.62e42fee00000p-1, kLn2Low = 0x1.a39ef35793c76p-33;

constexpr auto kInverseFactorials = [] {
  std::array<double, 18> terms{1};
  for (size_t n = 1; n < terms.size(); ++n) terms[n] = terms[n - 1] / double(n);
  return terms;
}();

// For |x| below 2^51.
double nearest(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

}  // namespace

double exp(double x) {
  if (!(x > -700)) return x == x ? 0 : x;
  if (x > 709) return std::numeric_limits<double>::infinity();
  const double n = nearest(x * std::numbers::log2e), r = (x - n * kLn2High) - n * kLn2Low;
  double series = 0;
  for (int term = 13; term >= 0; --term) series = series * r + kInverseFactorials[term];
  return series * std::bit_cast<double>(uint64_t(int64_t(n) + 1023) << 52);
}

double log(double x) {
  if (x == 0) return -std::numeric_limits<double>::infinity();
  if (!(x > 0)) return std::numeric_limits<double>::quiet_NaN();
  if (std::isinf(x)) return x;
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < std::numbers::sqrt2 / 2) m *= 2, --exponent;
  const double s = (m - 1) / (m + 1);  // log m = 2 atanh s
  double series = 0;
  for (int term = 21; term > 0; term -= 2) series = series * (s * s) + 1.0 / term;
  return exponent * kLn2High + (2 * s * series + exponent * kLn2Low);
}

Turn turn(double angle) {
  const double quarters = nearest(angle * (2 / std::numbers::pi)),
               r = angle - quarters * (std::numbers::pi / 2);
  double cos = 0, sin = 0;
  for (int term = 16; term >= 0; term -= 2) {
    cos = kInverseFactorials[term] - cos * (r * r);
    sin = kInverseFactorials[term + 1] - sin * (r * r);
  }
  sin *= r;
  const Turn turns[] = {{cos, sin}, {-sin, cos}, {-cos, -sin}, {sin, -cos}};
  return turns[int64_t(quarters) & 3];
}

}  // namespace forerun::exact
