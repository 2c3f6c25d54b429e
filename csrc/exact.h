// exp, log, sine and cosine of doubles, from +, -, * and / alone. libm's differ from machine to machine.
#pragma once

namespace forerun::exact {

double exp(double x);
double log(double x);

struct Turn {
  double cos, sin;
};
// Good to about 1e-16 times the angle.
Turn turn(double angle);

}  // namespace forerun::exact
