//! Turns a file's bytes into UTF-8 and counts its lines. No byte is ever replaced.
//!
//! Without a byte-order mark or `--encoding`, the choice between UTF-8 and Windows-1252 waits for the
//! first chunk that is not ASCII, however late that comes, and the rest of the file must agree with it.

use std::io::Read;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::InputError;

pub(super) const CHUNK: usize = 256 << 10;

pub(super) struct Text {
    /// `None` once it has ended or failed.
    source: Option<Box<dyn Read + Send>>,
    undecoded: Vec<u8>,
    /// `None` while every byte so far was ASCII.
    decoder: Option<Decoder>,
    guessed_1252: bool,
    decoded: String,
    at: usize,
    line: u64,
    after_cr: bool,
    /// Held back until the text before it is read, so that it is reported on its own line.
    failure: Option<String>,
}

impl Text {
    pub(super) fn open(
        source: Box<dyn Read + Send>,
        encoding: Option<&'static Encoding>,
    ) -> Result<Self, InputError> {
        let mut text = Self { source: Some(source), ..Self::of("", 1) };
        text.read_chunk();
        let problem = match text.undecoded[..] {
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "the file is compressed; unpack it first",
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                "the file is a workbook or a zip archive; save it as CSV, or unpack it"
            }
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "the file is UTF-32; save it as UTF-8",
            _ => {
                let marked = Encoding::for_bom(&text.undecoded).map(|(encoding, _)| encoding);
                let encoding = marked.or(encoding).or_else(|| unmarked_utf16(&text.undecoded));
                text.decoder = encoding.map(Encoding::new_decoder_with_bom_removal);
                text.decode();
                return Ok(text);
            }
        };
        Err(InputError::new(1, problem))
    }

    /// Text that is already in memory, and starts on `line`.
    pub(super) fn of(text: &str, line: u64) -> Self {
        Self {
            source: None,
            undecoded: Vec::new(),
            decoder: None,
            guessed_1252: false,
            decoded: text.to_owned(),
            at: 0,
            line,
            after_cr: false,
            failure: None,
        }
    }

    /// The line of the next byte.
    pub(super) fn line(&self) -> u64 {
        self.line
    }

    /// A chunk or more of what comes next, which stays unread. Call it between characters only.
    pub(super) fn sample(&mut self) -> &str {
        while self.decoded.len() - self.at < CHUNK && self.source.is_some() {
            self.refill();
        }
        &self.decoded[self.at..]
    }

    /// Whether the sample runs to the end of the file.
    pub(super) fn is_all_sampled(&self) -> bool {
        self.source.is_none() && self.failure.is_none()
    }

    pub(super) fn is_blank(&mut self) -> bool {
        self.sample().trim().is_empty() && self.is_all_sampled()
    }

    /// The error that cut the sample short, if one did.
    pub(super) fn failure(&self) -> Option<InputError> {
        let problem = self.failure.as_ref()?;
        let mut rest = Self::of(&self.decoded[self.at..], self.line);
        while let Ok(Some(_)) = rest.take() {}
        Some(InputError::new(rest.line, problem))
    }

    #[inline]
    pub(super) fn peek(&mut self) -> Result<Option<u8>, InputError> {
        match self.decoded.as_bytes().get(self.at) {
            Some(byte) => Ok(Some(*byte)),
            None => self.peek_next_chunk(),
        }
    }

    #[inline]
    pub(super) fn take(&mut self) -> Result<Option<u8>, InputError> {
        let Some(byte) = self.peek()? else { return Ok(None) };
        self.at += 1;
        self.line += u64::from(byte == b'\r' || (byte == b'\n' && !self.after_cr));
        self.after_cr = byte == b'\r';
        Ok(Some(byte))
    }

    /// Like `take`, with LF for each of the three kinds of line end.
    #[inline]
    pub(super) fn take_with_lf(&mut self) -> Result<Option<u8>, InputError> {
        let byte = self.take()?;
        if byte != Some(b'\r') {
            return Ok(byte);
        }
        if self.peek()? == Some(b'\n') {
            self.take()?;
        }
        Ok(Some(b'\n'))
    }

    pub(super) fn skip_to_line(&mut self, line: u64) -> Result<(), InputError> {
        while self.line < line && self.take_with_lf()?.is_some() {}
        Ok(())
    }

    #[cold]
    fn peek_next_chunk(&mut self) -> Result<Option<u8>, InputError> {
        while self.at == self.decoded.len() && self.source.is_some() {
            self.refill();
        }
        match self.decoded.as_bytes().get(self.at) {
            Some(byte) => Ok(Some(*byte)),
            None => self.failure().map_or(Ok(None), Err),
        }
    }

    fn refill(&mut self) {
        self.decoded.drain(..self.at);
        self.at = 0;
        self.read_chunk();
        self.decode();
    }

    fn read_chunk(&mut self) {
        let Some(source) = &mut self.source else { return };
        match source.take(CHUNK as u64).read_to_end(&mut self.undecoded) {
            Ok(CHUNK) => {}
            Ok(_) => self.source = None,
            Err(error) => self.fail(format!("reading the file failed: {error}")),
        }
    }

    fn decode(&mut self) {
        let last = self.source.is_none();
        let mut bytes = std::mem::take(&mut self.undecoded);
        // Half a character cannot be judged, so what follows the last ASCII byte waits for the next chunk.
        if let Some(end) = bytes.iter().rposition(u8::is_ascii).filter(|_| !last) {
            self.undecoded = bytes.split_off(end + 1);
        }
        if self.decoder.is_none() && !bytes.is_ascii() {
            self.guessed_1252 = first_utf8_character(&bytes).is_none();
            let encoding = if self.guessed_1252 { WINDOWS_1252 } else { UTF_8 };
            self.decoder = Some(encoding.new_decoder_without_bom_handling());
        }
        if let Some(end) = self.guessed_1252.then(|| first_unlike_1252(&bytes)).flatten() {
            bytes.truncate(end);
            self.fail(format!("the text is not all UTF-8, and does not look like Windows-1252; {NAME_IT}"));
        }
        let Some(decoder) = &mut self.decoder else {
            self.decoded.push_str(&String::from_utf8_lossy(&bytes));
            return;
        };
        self.decoded.reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
        let (result, _) = decoder.decode_to_string_without_replacement(&bytes, &mut self.decoded, last);
        if result != DecoderResult::InputEmpty {
            let name = decoder.encoding().name();
            self.fail(format!("the file is read as {name}, but has bytes that are not; {NAME_IT}"));
        }
    }

    fn fail(&mut self, problem: String) {
        self.source = None;
        self.failure.get_or_insert(problem);
    }
}

const NAME_IT: &str = "save the file as UTF-8, or name its encoding with --encoding";

/// Separators, digits and quotes are ASCII, so UTF-16 shows as NULs on one side of the byte pairs.
fn unmarked_utf16(bytes: &[u8]) -> Option<&'static Encoding> {
    let head = &bytes[..bytes.len().min(4096)];
    let nuls = |side| head.iter().skip(side).step_by(2).filter(|byte| **byte == 0).count();
    let wins = |many, few| many > head.len() / 16 && many > few * 4;
    let (even, odd) = (nuls(0), nuls(1));
    wins(odd, even).then_some(UTF_16LE).or(wins(even, odd).then_some(UTF_16BE))
}

/// Where the first well-formed UTF-8 character beyond ASCII starts. Other encodings seldom form one.
fn first_utf8_character(bytes: &[u8]) -> Option<usize> {
    let mut start = 0;
    for chunk in bytes.utf8_chunks() {
        if let Some(at) = chunk.valid().bytes().position(|byte| !byte.is_ascii()) {
            return Some(start + at);
        }
        start += chunk.valid().len() + chunk.invalid().len();
    }
    None
}

/// Any bytes decode as Windows-1252, so a wrong guess shows only in what they spell: UTF-8, a byte with
/// no character, or the long runs beyond ASCII that Cyrillic, Greek or Chinese make.
fn first_unlike_1252(bytes: &[u8]) -> Option<usize> {
    let unassigned = bytes.iter().position(|byte| matches!(byte, 0x81 | 0x8d | 0x8f | 0x90 | 0x9d));
    let run = bytes.windows(4).position(|run| run.iter().all(|byte| !byte.is_ascii()) && run[1] != run[2]);
    [first_utf8_character(bytes), unassigned, run].into_iter().flatten().min()
}
