//! Draws latency and bandwidth against size, as SVG.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;

/// Each line needs a colour of its own.
pub const MAX_LINES: usize = 10;
/// Colour-blind readers can tell these apart too.
const COLOURS: [RGBColor; MAX_LINES] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x00, 0x00, 0x00),
    RGBColor(0x88, 0x22, 0x55),
    RGBColor(0x99, 0x99, 0x33),
    RGBColor(0x88, 0x88, 0x88),
];
const WIDTH: u32 = 960;
const HEIGHT: u32 = 400;
const MAX_TICKS: usize = 8;
const FONT: &str = "sans-serif";

/// One measurement. Points with the same `line` are joined in order, and `line` is their legend.
#[derive(Debug, serde::Deserialize)]
pub struct Point {
    pub line: String,
    pub bytes: usize,
    pub median_us: f64,
    pub busbw_gbps: f64,
}

type DrawResult<T> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

pub fn draw(title: &str, points: &[Point]) -> DrawResult<String> {
    // A logarithmic axis has no zero.
    let points: Vec<_> = points.iter().filter(|point| point.bytes > 0).collect();
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, HEIGHT)).into_drawing_area();
        page.fill(&WHITE)?;
        let body = page.margin(8, 0, 0, 8).titled(&without_control_chars(title), (FONT, 20))?;
        let (left, right) = body.split_horizontally(WIDTH / 2);
        draw_panel(&left, &points, Metric::Latency)?;
        draw_panel(&right, &points, Metric::Bandwidth)?;
        page.present()?;
    }
    Ok(svg)
}

#[derive(Clone, Copy, PartialEq)]
enum Metric {
    Latency,
    Bandwidth,
}

impl Metric {
    /// Sizes and latencies are on logarithmic axes, so their coordinates are exponents.
    fn coordinates(self, point: &Point) -> (f64, f64) {
        let height = match self {
            Self::Latency => point.median_us.max(1e-3).log10(),
            Self::Bandwidth => point.busbw_gbps,
        };
        ((point.bytes as f64).log2(), height)
    }

    fn tick_label(self, height: f64) -> String {
        three_significant_digits(if self == Self::Latency { 10_f64.powf(height) } else { height })
    }
}

struct Axis {
    title: &'static str,
    range: Range<f64>,
    ticks: usize,
}

fn draw_panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    points: &[&Point],
    metric: Metric,
) -> DrawResult<()> {
    let (sizes, heights): (Vec<_>, Vec<_>) =
        points.iter().map(|point| metric.coordinates(point)).unzip();
    let sizes = enclosing_range(&sizes);
    // A logarithmic axis gets no more ticks than it has whole exponents.
    let tick_count = |range: &Range<f64>| ((range.end - range.start) as usize + 1).min(MAX_TICKS);
    let y_axis = match metric {
        Metric::Latency => {
            let range = enclosing_range(&heights);
            Axis { title: "Latency (µs)", ticks: tick_count(&range), range }
        }
        Metric::Bandwidth => {
            let max_busbw = heights.iter().copied().fold(1e-3, f64::max);
            Axis { title: "Bus bandwidth (GB/s)", ticks: MAX_TICKS, range: 0.0..1.05 * max_busbw }
        }
    };
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(68)
        .build_cartesian_2d(sizes.clone(), y_axis.range)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_labels(tick_count(&sizes))
        .x_label_formatter(&|exponent| size_label(*exponent))
        .x_desc("Size")
        .y_labels(y_axis.ticks)
        .y_label_formatter(&|height| metric.tick_label(*height))
        .y_desc(y_axis.title)
        .draw()?;

    let mut lines = Vec::<&str>::new();
    for point in points {
        if !lines.contains(&&*point.line) {
            lines.push(&point.line);
        }
    }
    for (line, colour) in lines.into_iter().zip(COLOURS) {
        let coordinates =
            points.iter().filter(|point| point.line == line).map(|point| metric.coordinates(point));
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(coordinates, style).point_size(3))?
            .label(without_control_chars(line))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    if metric == Metric::Latency {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15)).draw()?;
    }
    Ok(())
}

/// The smallest range between two different whole numbers that holds all `values`.
fn enclosing_range(values: &[f64]) -> Range<f64> {
    let start = values.iter().copied().reduce(f64::min).unwrap_or(0.0).floor();
    start..values.iter().copied().fold(start + 1.0, f64::max).ceil()
}

fn size_label(exponent: f64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let unit = (exponent as usize / 10).min(UNITS.len() - 1);
    format!("{} {}", three_significant_digits((exponent - 10.0 * unit as f64).exp2()), UNITS[unit])
}

fn three_significant_digits(value: f64) -> String {
    format!("{value:.2e}").parse().unwrap_or(value).to_string()
}

/// plotters escapes markup, but XML cannot hold control characters even when they are escaped.
fn without_control_chars(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_odd_points_draw() {
        let point = |bytes, median_us| Point {
            line: "<b>&\u{1}".into(),
            bytes,
            median_us,
            busbw_gbps: 0.0,
        };
        for points in
            [vec![point(0, 1.0), point(1024, 0.0)], vec![point(1, 1.0), point(1 << 40, 1e9)]]
        {
            let svg = draw("</svg><script>", &points).unwrap();
            assert!(svg.contains("&lt;/svg&gt;&lt;script&gt;") && svg.contains("&lt;b&gt;&amp; "));
            assert!(
                svg.contains("1 KiB") && !svg.contains("NaN") && !svg.contains('\u{1}'),
                "{svg}"
            );
        }
    }
}
