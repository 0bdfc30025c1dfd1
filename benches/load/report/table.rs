//! A Markdown table that also lines up in a terminal.

/// Cells, each with the heading of its column.
pub type Row = Vec<(&'static str, String)>;

/// Only the cells under these headings.
pub fn columns(mut row: Row, headings: &[&str]) -> Row {
    row.retain(|(heading, _)| headings.contains(heading));
    row
}

/// The first `labels` columns are text, and go left. The rest are numbers, and go right.
pub fn print_table(labels: usize, rows: &[Row]) {
    let Some(first) = rows.first() else { return };
    let mut lines = vec![String::from("|"); rows.len() + 2];
    for (column, &(heading, _)) in first.iter().enumerate() {
        let mut cells = vec![heading];
        cells.extend(rows.iter().map(|row| row[column].1.as_str()));
        let widths = cells.iter().map(|cell| cell.chars().count());
        let width = widths.fold(3, usize::max);

        let is_label = column < labels;
        let rule = format!("{:->width$}", if is_label { "" } else { ":" });
        cells.insert(1, &rule);
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line += &if is_label {
                format!(" {cell:<width$} |")
            } else {
                format!(" {cell:>width$} |")
            };
        }
    }
    println!("\n{}", lines.join("\n"));
}
