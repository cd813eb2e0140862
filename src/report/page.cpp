#include "report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include <set>
#include <utility>

#include "report/chart.h"

namespace graft::report {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Graft report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 1200px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em }
h2, summary { font-size: 1.15em; font-weight: 600; margin: 1.4em 0 .5em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3em 1.6em .3em 0; border-bottom: 1px solid #8884 }
th { font-weight: 600 }
td, label, span { white-space: pre-wrap; overflow-wrap: anywhere }
input { accent-color: currentColor; margin-right: .5em }
small, i { color: #888; font-weight: 400 }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 1.5em; margin-top: 2em }
figure { margin: 0 }
figcaption { font-weight: 600 }
text { fill: #888; font-size: 12px; text-anchor: middle }
text.y { text-anchor: end; dominant-baseline: middle }
polyline, path { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round }
circle { fill: currentColor }
.grid { stroke: #8884; stroke-width: 1 }
.training { opacity: .5 }
.validation polyline { stroke-width: 2.5; stroke-dasharray: 7 4 }
.samples table { table-layout: fixed; width: 100%; min-width: 40em }
.band { opacity: .25; stroke-width: 1 }
)";

// The first colours can be told apart with any colour vision, and all are visible on white and on black.
std::string colour_of(size_t run) {
  constexpr const char* kColours[] = {"#2b7bd6", "#e0701a", "#14a07a", "#c65fa5", "#a08c12", "#7f7f7f"};
  return run < std::size(kColours) ? kColours[run] : fmt::format("hsl({} 60% 50%)", run * 137 % 360);
}

std::string escaped(std::string_view text) {
  constexpr std::string_view kMarkup = "&<>\"'";
  std::string html;
  for (const char letter : text)
    html += kMarkup.find(letter) == std::string_view::npos ? std::string(1, letter) : fmt::format("&#{:d};", letter);
  return html;
}

std::string table(std::string_view id, const std::string& rows) {
  return fmt::format("<div class=\"table\"><table id=\"{}\">\n{}</table></div>\n", id, rows);
}

std::string best_of(const std::vector<Point>& points) {
  const auto best = std::ranges::min_element(
      points, {}, [](const Point& point) { return std::isnan(point.value) ? INFINITY : point.value; });
  return best == points.end() ? "" : fmt::format("{:.4f} at step {:.0f}", best->value, best->step);
}

// The table is also the charts' legend, and its checkboxes hide runs.
std::string summary_table(std::span<const History> runs) {
  std::string rows =
      "<tr><th>Run<th>Steps<th>Last loss<th>Best validation loss<th>Tokens<th>Time in steps<th>Tokens a second\n";
  for (size_t i = 0; i < runs.size(); ++i) {
    const History& run = runs[i];
    const std::vector<Point>& losses = run.points(kLoss);
    rows +=
        fmt::format(R"(<tr><th><label class="run{0}"><input type="checkbox" id="show{0}" checked>{1}</label><td>{2})",
                    i, escaped(run.name), losses.size());
    if (run.skipped_steps > 0) rows += fmt::format(" ({} skipped)", run.skipped_steps);
    const double seconds = std::round(run.seconds);
    rows += fmt::format("<td>{}<td>{}<td>{:.0f}<td>{:.0f}:{:02.0f}:{:02.0f}<td>{}</tr>\n",
                        losses.empty() ? "" : fmt::format("{:.4f}", losses.back().value),
                        best_of(run.points(kValidationLoss)), run.tokens, std::floor(seconds / 3600),
                        std::floor(std::fmod(seconds, 3600) / 60), std::fmod(seconds, 60),
                        run.seconds > 0 ? fmt::format("{:.0f}", run.tokens / run.seconds) : "");
  }
  return table("runs", rows);
}

std::string cell(const std::string& text, size_t rows = 1) {
  constexpr size_t kLongestText = 1000;
  const std::string start = fmt::format("{:.{}}", text, kLongestText);
  return fmt::format("<td{}>{}{}</td>", rows > 1 ? fmt::format(" rowspan=\"{}\"", rows) : "", escaped(start),
                     start.size() < text.size() ? "…" : "");
}

std::string completions_table(const History& run, size_t index) {
  if (run.groups.empty()) return "";
  std::string rows =
      R"(<tr><th style="width: 3em">Step<th style="width: 30%">Prompt<th>Completion<th style="width: 4em">Reward</tr>)";
  for (const RewardedGroup& group : run.groups) {
    const size_t count = group.completions.size();
    for (std::string opening = cell(std::to_string(group.step), count) + cell(group.prompt, count);
         const auto& [text, reward] : group.completions)
      rows += fmt::format("<tr>{}{}{}</tr>\n", std::exchange(opening, ""), cell(text),
                          cell(reward ? fmt::format("{:.3g}", *reward) : "none"));
  }
  return fmt::format(
      "<section class=\"samples\"><h2>Completions of <span class=\"run{}\">{}</span></h2>\n{}</section>\n", index,
      escaped(run.name), table(fmt::format("completions{}", index), rows));
}

std::string samples_table(const History& run, size_t index) {
  const Samples& samples = run.samples;
  if (samples.rows.empty()) return "";
  std::string rows =
      fmt::format("<tr><th>Prompt<th>The row's answer{}<th>After</tr>\n", samples.has_before ? "<th>Before" : "");
  for (const Sample& sample : samples.rows) {
    rows += fmt::format("<tr>{}{}{}{}</tr>\n", cell(sample.prompt), cell(sample.answer),
                        samples.has_before ? cell(sample.before) : "", cell(sample.after));
  }
  return fmt::format(
      "<section class=\"samples\"><h2>Replies of <span class=\"run{}\">{}</span> "
      "<small>{}</small></h2>\n{}</section>\n",
      index, escaped(run.name), samples.are_held_out ? "to validation rows" : "to rows that it was trained on",
      table(fmt::format("samples{}", index), rows));
}

std::string setting_cell(const History& run, const std::string& key) {
  const auto found = std::ranges::find(run.settings, key, [](const auto& setting) { return setting.first; });
  return fmt::format("<td>{}</td>", found == run.settings.end() ? "<i>unset</i>" : escaped(found->second));
}

std::string settings_tables(std::span<const History> runs) {
  std::vector<std::string> seen = {"output"};  // `output` is skipped, since it is the run's name and always differs.
  std::string differing, shared;
  for (const History& owner : runs) {
    for (const auto& [key, value] : owner.settings) {
      if (std::ranges::find(seen, key) != seen.end()) continue;
      seen.push_back(key);
      const std::string own = setting_cell(owner, key);
      std::string cells;
      bool differs = false;
      for (const History& run : runs) {
        const std::string cell = setting_cell(run, key);
        differs |= cell != own;
        cells += cell;
      }
      (differs ? differing : shared) += fmt::format("<tr><th>{}</th>{}</tr>\n", escaped(key), differs ? cells : own);
    }
  }
  if (runs.size() == 1) return "<h2>Settings</h2>\n" + table("shared", shared);
  std::string names = "<tr><th></th>";
  for (size_t i = 0; i < runs.size(); ++i)
    names += fmt::format(R"(<th><span class="run{}">{}</span></th>)", i, escaped(runs[i].name));
  return fmt::format("<h2>Settings that differ</h2>\n{}<details><summary>Shared settings</summary>{}</details>\n",
                     differing.empty() ? "<p>None.</p>" : table("differing", names + "</tr>\n" + differing),
                     table("shared", shared));
}

}  // namespace

bool is_page(std::string_view html) { return html.find("<title>Graft report</title>") != std::string_view::npos; }

std::string draw_page(std::span<const History> runs) {
  std::string html(kHead);
  for (size_t i = 0; i < runs.size(); ++i) {
    html += fmt::format(".run{0} {{ color: {1} }} body:has(#show{0}:not(:checked)) g.run{0} {{ display: none }}\n", i,
                        colour_of(i));
  }
  html += "</style>\n<h1>Graft report</h1>\n" + summary_table(runs) + "<main>\n";
  std::set<std::string> drawn;
  for (const History& run : runs) {
    for (const Curve& curve : run.curves) {
      if (!curve.key.starts_with(kValidationPrefix) && drawn.insert(curve.key).second) html += draw_chart(curve, runs);
    }
  }
  html += "</main>\n";
  for (size_t i = 0; i < runs.size(); ++i) html += samples_table(runs[i], i) + completions_table(runs[i], i);
  return html + settings_tables(runs) + "</html>\n";
}

}  // namespace graft::report
