//! Splits CSV text into rows of cells.
//!
//! The `csv` crate accepts any input: an unclosed quote swallows the rest of the file into one cell, of
//! any size. Here that is an error, and so is text after a closing quote.

use std::ops::Range;

use super::{InputError, MAX_RECORD, text::Text};

/// Four times a spreadsheet's limit; it keeps a line of bare separators from filling memory.
const MAX_CELLS: usize = 1 << 16;

#[derive(Default, Clone)]
pub(super) struct Row {
    pub(super) line: u64,
    text: String,
    cells: Vec<Cell>,
}

#[derive(Clone)]
struct Cell {
    range: Range<usize>,
    quoted: bool,
}

impl Row {
    /// Reads the next row that is not blank into `self`; false at the end of the text.
    pub(super) fn read(&mut self, text: &mut Text, separator: u8) -> Result<bool, InputError> {
        while text.peek()?.is_some() {
            self.read_line(text, separator)?;
            if self.filled().next().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn width(&self) -> usize {
        self.cells.len()
    }

    /// A cell's value. Spaces around it count only inside quotes.
    pub(super) fn cell(&self, index: usize) -> &str {
        let written = self.written(index);
        if self.cells[index].quoted { written } else { trimmed(written) }
    }

    pub(super) fn written(&self, index: usize) -> &str {
        &self.text[self.cells[index].range.clone()]
    }

    /// The cells that are not blank, trimmed.
    pub(super) fn filled(&self) -> impl Iterator<Item = &str> {
        (0..self.width()).map(|index| trimmed(self.written(index))).filter(|cell| !cell.is_empty())
    }

    fn read_line(&mut self, text: &mut Text, separator: u8) -> Result<(), InputError> {
        self.line = text.line();
        self.cells.clear();
        let mut bytes = std::mem::take(&mut self.text).into_bytes();
        bytes.clear();
        let (mut start, mut quoted, mut only_spaces) = (0, false, true);
        loop {
            let byte = text.take_with_lf()?.unwrap_or(b'\n');
            if byte == separator || byte == b'\n' {
                self.cells.push(Cell { range: start..bytes.len(), quoted });
                (start, quoted, only_spaces) = (bytes.len(), false, true);
                if byte == b'\n' {
                    break;
                }
                if self.cells.len() == MAX_CELLS {
                    let problem =
                        format!("the row has over {MAX_CELLS} cells; check --separator and --format");
                    return Err(InputError::new(self.line, problem));
                }
            } else if quoted {
                if !matches!(byte, b' ' | b'\t') {
                    let problem = "text follows a quoted cell; write a quote inside a cell as \"\", or check \
                                   --separator and --format";
                    return Err(InputError::new(self.line, problem));
                }
            } else if byte == b'"' && only_spaces {
                bytes.truncate(start);
                self.read_quoted(text, &mut bytes)?;
                quoted = true;
            } else {
                only_spaces &= matches!(byte, b' ' | b'\t');
                self.push(&mut bytes, byte)?;
            }
        }
        self.text =
            String::from_utf8(bytes).map_err(|error| InputError::new(self.line, error.to_string()))?;
        Ok(())
    }

    fn read_quoted(&self, text: &mut Text, bytes: &mut Vec<u8>) -> Result<(), InputError> {
        let opened = text.line();
        while let Some(byte) = text.take_with_lf()? {
            if byte == b'"' {
                if text.peek()? != Some(b'"') {
                    return Ok(());
                }
                text.take()?;
            }
            self.push(bytes, byte)?;
        }
        Err(InputError::new(opened, "a quote opens here and is never closed; close it, or remove it"))
    }

    #[inline]
    fn push(&self, bytes: &mut Vec<u8>, byte: u8) -> Result<(), InputError> {
        bytes.push(byte);
        if bytes.len() > MAX_RECORD { Err(InputError::too_large(self.line)) } else { Ok(()) }
    }
}

/// Files joined end to end carry their byte-order marks into a cell.
fn trimmed(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}
