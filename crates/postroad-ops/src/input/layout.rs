//! Finds a CSV file's separator and header in a sample of its first rows.
//!
//! A row above the header is skipped only when it cannot be the header itself: it has one cell, or it is
//! narrower than a row that holds every name the options ask for. Any other shape fails further on, as a
//! header that does not fit its rows.

use super::{InputError, Options, options, rows::Row, shown, text::Text};

const SEPARATORS: [u8; 4] = *b",;\t|";
const SAMPLE_ROWS: usize = 1000;

pub(super) struct Layout {
    pub(super) separator: u8,
    pub(super) header: Row,
    /// The first rows below the header. They are still unread in the text.
    pub(super) sample: Vec<Row>,
}

/// The sample as one separator splits it.
struct Reading {
    separator: u8,
    rows: Vec<Row>,
    header: usize,
    has_names: bool,
}

/// Reads `text` to the end of its header.
pub(super) fn find(text: &mut Text, options: &Options) -> Result<Layout, InputError> {
    let declared = declared_separator(text.sample());
    text.skip_to_line(options.header_line.unwrap_or(1).max(if declared.is_some() { 2 } else { 1 }))?;
    let separators = options.separator.or(declared).map_or(SEPARATORS.to_vec(), |separator| vec![separator]);
    let mut readings: Vec<_> = separators.into_iter().map(|s| Reading::new(text, s, options)).collect();
    // Stable, so that a file with one column is read with the first separator.
    readings.sort_by_key(|reading| std::cmp::Reverse(reading.rank()));
    let mut best = readings.remove(0);
    let Some(line) = best.rows.get(best.header).map(|row| row.line) else {
        let line = text.line();
        Row::default().read(text, best.separator)?;
        return Err(InputError::new(line, "no header was found; give its line with --header-line"));
    };
    if let Some(rival) = readings.first().filter(|rival| rival.rank() == best.rank() && best.rank().1 > 0) {
        let (one, other) = (best.separator as char, rival.separator as char);
        let problem = format!("both {one:?} and {other:?} could be the separator; choose with --separator");
        return Err(InputError::new(line, problem));
    }
    if let Some(doubt) = best.doubt().filter(|_| options.header_line.is_none() && !best.has_names) {
        let problem = format!("{doubt}; add a header, give its line with --header-line, or check --format");
        return Err(text.failure().unwrap_or(InputError::new(line, problem)));
    }
    text.skip_to_line(line)?;
    let mut header = Row::default();
    header.read(text, best.separator)?;
    Ok(Layout { separator: best.separator, header, sample: best.rows.split_off(best.header + 1) })
}

/// Excel's `sep=;` line, which gains quotes and padding when it is saved again.
fn declared_separator(sample: &str) -> Option<u8> {
    let line = sample.split(['\n', '\r']).next()?.trim_start_matches('"');
    let rest = line.get(4..).filter(|_| line[..4].eq_ignore_ascii_case("sep="))?;
    let separator = options::separator(rest.get(..1)?).ok()?;
    rest.bytes().all(|byte| byte == separator || b"\" ".contains(&byte)).then_some(separator)
}

impl Reading {
    fn new(text: &mut Text, separator: u8, options: &Options) -> Self {
        let line = text.line();
        let mut sample = Text::of(text.sample(), line);
        let (mut rows, mut row) = (Vec::new(), Row::default());
        // An error here may only mean a wrong separator. A real one comes again when the row is read.
        while rows.len() < SAMPLE_ROWS && matches!(row.read(&mut sample, separator), Ok(true)) {
            rows.push(row.clone());
        }
        // The sample may end within its last row, and half a number would be false evidence.
        let is_cut = !text.is_all_sampled() && rows.last().is_some_and(|last| last.line == sample.line());
        rows.truncate(rows.len() - usize::from(is_cut));

        let candidates = if options.header_line.is_some() { &rows[..rows.len().min(1)] } else { &rows };
        let named = named_header(candidates, options);
        let header = named.or_else(|| candidates.iter().position(|row| !is_title(row))).unwrap_or(0);
        Self { separator, header, has_names: named.is_some(), rows }
    }

    /// Higher is likelier: the names asked for, then rows that split at all, then rows that split alike.
    fn rank(&self) -> (bool, usize, usize) {
        let table = &self.rows[self.header..];
        let split = table.iter().take_while(|row| row.width() > 1);
        let alike = split.clone().filter(|row| row.width() == table[0].width());
        (self.has_names, split.count(), alike.count())
    }

    fn doubt(&self) -> Option<String> {
        let (header, below) = (&self.rows[self.header], self.rows.get(self.header + 1));
        if let Some(cell) = header.filled().find(|cell| is_value(cell)) {
            return Some(format!("this row would be the header, but {} looks like data", shown(cell)));
        }
        let is_unsure = match below {
            None => self.header > 0,
            Some(below) => header.width() == 1 && below.line > header.line + 1,
        };
        is_unsure.then(|| "it is unclear whether this row is the header".to_owned())
    }
}

fn named_header(rows: &[Row], options: &Options) -> Option<usize> {
    let columns = options.columns.iter().map(|column| &column.name);
    let wanted =
        options.key_field.iter().chain(&options.id_field).chain(&options.subject_field).chain(columns);
    let wanted: Vec<_> = wanted.map(|name| options.field_name(name)).collect();
    let has =
        |row: &Row, name: &String| (0..row.width()).any(|i| options.field_name(row.written(i)) == *name);
    let at = rows.iter().position(|row| !wanted.is_empty() && wanted.iter().all(|name| has(row, name)))?;
    let filled = rows[at].filled().count();
    let is_above = |row: &Row| row.filled().count() < filled || (at == 1 && is_title(row));
    rows[..at].iter().all(is_above).then_some(at)
}

fn is_title(row: &Row) -> bool {
    row.filled().count() == 1 && !row.cell(0).is_empty()
}

/// A number, date, time, piece of JSON or markup: something that nobody names a column.
fn is_value(cell: &str) -> bool {
    let is_numeric = cell.chars().all(|c| c.is_ascii_digit() || " .,:/+-TZ".contains(c));
    let starts_with_digit = cell.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit());
    (is_numeric && starts_with_digit) || cell.starts_with(['{', '<']) || cell.contains('\0')
}
