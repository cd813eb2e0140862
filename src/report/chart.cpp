#include "report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace graft::report {
namespace {

constexpr double kWidth = 560, kHeight = 300;
constexpr double kLeft = 62, kRight = 536, kTop = 12, kBottom = 260;  // The edges of the plot area.
constexpr size_t kMostPoints = 500;                                   // This is about one point for each unit of width.
constexpr size_t kMostDots = 40;
// Above this ratio of the largest value to the least, a spike would flatten the rest of a linear plot.
constexpr double kLogScaleRatio = 100;

bool is_drawable(double value) { return std::abs(value) < 1e300; }

struct Extent {
  double least = INFINITY;
  double most = -INFINITY;

  void add(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
};

// Maps values to the figure's coordinates, from `start` to `end`. Its ticks are at 1, 2 or 5 times a power of ten.
class Axis {
 public:
  Axis(Extent extent, double start, double end, bool logarithmic, double least_tick_step)
      : start_(start), end_(end), logarithmic_(logarithmic) {
    double least = scaled(extent.least), most = scaled(extent.most);
    if (most - least <= std::max(1e-4 * std::abs(most), 1e-30)) {  // A flat line gets room around it.
      const double margin = std::abs(most) < 1e-20 ? 1 : std::abs(most) / 10;
      least -= margin;
      most += margin;
    }
    const double rough = std::max((most - least) / 6, logarithmic ? 1 : least_tick_step);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick_step_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first_tick_index_ = std::floor(least / tick_step_);
    intervals_ = static_cast<int>(std::ceil(most / tick_step_) - first_tick_index_);
  }

  double place(double value) const {
    return start_ + (end_ - start_) * (scaled(value) / tick_step_ - first_tick_index_) / intervals_;
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= intervals_; ++i) {
      const double tick = (first_tick_index_ + i) * tick_step_;
      values.push_back(logarithmic_ ? std::pow(10, tick) : tick);
    }
    return values;
  }

 private:
  double scaled(double value) const { return logarithmic_ ? std::log10(value) : value; }

  double start_, end_;
  bool logarithmic_;
  double tick_step_, first_tick_index_;  // The first tick is at the product of these two.
  int intervals_;
};

std::string draw_grid(const Axis& x, const Axis& y) {
  std::string svg;
  for (const double tick : y.ticks()) {
    svg += fmt::format(R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text class="y" x="{3}" y="{1:.1f}">{4:g}</text>)",
                       kLeft, y.place(tick), kRight, kLeft - 6, tick);
  }
  for (const double tick : x.ticks())
    svg += fmt::format(R"(<text class="x" x="{:.1f}" y="{}">{:.0f}</text>)", x.place(tick), kBottom + 18, tick);
  return svg + fmt::format(R"(<text x="{}" y="{}">step</text>)", (kLeft + kRight) / 2, kHeight - 5);
}

// A long curve is downsampled to the mean of each group of neighbouring points. A band from each group's minimum to its
// maximum keeps spikes visible. A value that isn't finite is drawn as a cross at the top.
std::string draw_run(std::span<const Point> points, const Axis& x, const Axis& y) {
  std::vector<Point> finite;
  std::set<double> crosses;
  for (const Point& point : points) {
    if (is_drawable(point.value)) {
      finite.push_back(point);
    } else {
      crosses.insert(std::round(x.place(point.step)));
    }
  }
  const size_t group = (finite.size() + kMostPoints - 1) / kMostPoints;
  std::string line, band, marks;
  for (size_t first = 0; first < finite.size(); first += group) {
    const auto part = std::span(finite).subspan(first, std::min(group, finite.size() - first));
    Extent values;
    double mean = 0;
    for (const Point& point : part) {
      values.add(point.value);
      mean += point.value / static_cast<double>(part.size());
    }
    const double x_position = x.place((part.front().step + part.back().step) / 2);
    line += fmt::format("{:.1f},{:.1f} ", x_position, y.place(mean));
    if (group > 1)
      band += fmt::format("M{:.1f} {:.1f}V{:.1f}", x_position, y.place(values.least), y.place(values.most));
    if (finite.size() <= kMostDots) {
      marks += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {:.0f}: {:g}</title></circle>)",
                           x_position, y.place(mean), part[0].step, mean);
    }
  }
  for (const double x_position : crosses) {
    marks += fmt::format(R"(<path class="cross" d="M{} {}l8 8m0-8l-8 8"><title>not finite</title></path>)",
                         x_position - 4, kTop - 4);
  }
  return fmt::format(R"(<path class="band" d="{}"/><polyline points="{}"/>{})", band, line, marks);
}

}  // namespace

std::string draw_chart(const Curve& curve, std::span<const History> runs) {
  const auto is_there = [&](const std::string& each) {
    return std::ranges::any_of(runs, [&](const History& run) { return !run.points(each).empty(); });
  };
  const std::string validation = kValidationPrefix + curve.key;
  const bool has_validation = is_there(validation);
  if (!is_there(curve.key) && !has_validation) return "";
  const std::vector<std::string> curves = has_validation ? std::vector{curve.key, validation} : std::vector{curve.key};
  Extent steps{0, 1}, values;
  for (const History& run : runs) {
    // Every chart spans all the training steps, so that the charts line up.
    if (!run.points(kLoss).empty()) steps.add(run.points(kLoss).back().step);
    for (const std::string& each : curves) {
      for (const Point& point : run.points(each)) {
        steps.add(point.step);
        if (is_drawable(point.value)) values.add(point.value);
      }
    }
  }
  if (values.least > values.most) values = {0, 1};
  const bool logarithmic =
      curve.key != std::string_view("lr") && values.least > 1e-30 && values.most > kLogScaleRatio * values.least;
  const Axis x(steps, kLeft, kRight, false, 1);
  const Axis y(values, kBottom, kTop, logarithmic, 0);
  std::string svg = draw_grid(x, y);
  for (size_t line = 0; line < curves.size(); ++line) {
    const char* kind = !has_validation ? "" : line == 0 ? " training" : " validation";
    for (size_t i = 0; i < runs.size(); ++i)
      svg += fmt::format("\n<g class=\"run{}{}\">{}</g>", i, kind, draw_run(runs[i].points(curves[line]), x, y));
  }
  const std::string notes =
      fmt::format("{}{}", has_validation ? " <small>(training is faint, and validation dashed)</small>" : "",
                  logarithmic ? " <small>log scale</small>" : "");
  return fmt::format(
      "<figure><figcaption>{0}{1}</figcaption><svg role=\"img\" aria-label=\"{0}\" viewBox=\"0 0 {2} {3}\">{4}</svg>"
      "</figure>\n",
      curve.title, notes, kWidth, kHeight, svg);
}

}  // namespace graft::report
