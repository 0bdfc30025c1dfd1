//! A bar chart, as SVG.

const WIDTH: usize = 720;
const TOP: usize = 52;
const BARS_LEFT: usize = 200;
const LONGEST_BAR: f64 = 380.0;
const BAR_HEIGHT: usize = 18;
const BAR_STEP: usize = 21;
const GROUP_GAP: usize = 14;
const FIRST_COLOUR: &str = "#0b7285";
const OTHER_COLOUR: &str = "#adb5bd";

pub struct Group {
    pub title: String,
    /// Each with its name and figure.
    pub bars: Vec<(&'static str, f64)>,
}

pub fn svg(title: &str, in_words: impl Fn(f64) -> String, groups: &[Group]) -> String {
    let bars = groups.iter().flat_map(|group| &group.bars);
    let highest = bars.map(|&(_, rate)| rate).fold(1.0, f64::max);
    let mut shapes = Vec::new();
    let mut top = TOP;
    for group in groups {
        let middle = top + (group.bars.len() - 1) * BAR_STEP / 2;
        shapes.push(text(BARS_LEFT - 12, middle, "end", &group.title));
        for (index, &(name, rate)) in group.bars.iter().enumerate() {
            let colour = if index == 0 {
                FIRST_COLOUR
            } else {
                OTHER_COLOUR
            };
            let length = (rate / highest * LONGEST_BAR).ceil() as usize;
            let size = format!(r#"width="{length}" height="{BAR_HEIGHT}""#);
            shapes.push(format!(
                r#"<rect x="{BARS_LEFT}" y="{top}" {size} rx="2" fill="{colour}"/>"#
            ));
            let label = format!("{name} {}", in_words(rate));
            shapes.push(text(BARS_LEFT + length + 8, top, "start", &label));
            top += BAR_STEP;
        }
        top += GROUP_GAP;
    }
    let shapes = shapes.join("\n");
    // The background is white, not clear, so that the text can be read on a dark page.
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" viewBox="0 0 {WIDTH} {top}" font-family="sans-serif" font-size="13" fill="#212529">
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="{BARS_LEFT}" y="32" font-size="15" font-weight="bold">{title}</text>
{shapes}
</svg>
"##
    )
}

/// Text that is level with a bar at `top`.
fn text(x: usize, top: usize, anchor: &str, content: &str) -> String {
    let baseline = top + BAR_HEIGHT - 4;
    format!(r#"<text x="{x}" y="{baseline}" text-anchor="{anchor}">{content}</text>"#)
}
