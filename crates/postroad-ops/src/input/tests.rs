use std::io::{self, Cursor, Read};

use clap::Parser;

use super::{InputError, MAX_RECORD, Options, Record, records, text::CHUNK};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

fn parse(flags: &str) -> Result<Options, clap::Error> {
    Command::try_parse_from(["send"].into_iter().chain(flags.split_whitespace()))
        .map(|command| command.options)
}

fn stream(source: impl Read + Send + 'static, flags: &str) -> Result<Vec<Record>, InputError> {
    records(Box::new(source), &parse(flags).unwrap())?.collect()
}

fn read(file: impl AsRef<[u8]>, flags: &str) -> Result<Vec<Record>, InputError> {
    stream(Cursor::new(file.as_ref().to_vec()), flags)
}

#[track_caller]
fn bodies(file: impl AsRef<[u8]>, flags: &str) -> Vec<String> {
    read(file, flags).unwrap().into_iter().map(|record| String::from_utf8(record.body).unwrap()).collect()
}

/// The values in a file of one column, of type `kind`.
#[track_caller]
fn typed(kind: &str, cells: &[&str], flags: &str) -> Vec<String> {
    let bodies =
        bodies(format!("v\n{}", cells.join("\n")), &format!("--separator ; --column v:{kind} {flags}"));
    bodies.iter().map(|body| body[5..body.len() - 1].trim_matches('"').to_owned()).collect()
}

#[track_caller]
fn refused(file: impl AsRef<[u8]>, flags: &str, line: u64, words: &str) {
    let error = read(file, flags).map(|records| records.len()).unwrap_err().to_string();
    assert!(error.starts_with(&format!("line {line}: ")) && error.contains(words), "{error}");
}

const CLEAN: &str = "id,full_name\n1,José\n2,Ann\n";
const MESSAGES: [&str; 2] = [r#"{"id":"1","full_name":"José"}"#, r#"{"id":"2","full_name":"Ann"}"#];

#[test]
fn csv_as_people_save_it_gives_the_same_messages() {
    for file in [
        CLEAN,
        "\u{feff}id,full_name\r\n1,José\r\n2,Ann",
        "id,full_name\r1,José\r2,Ann\r",
        "ID ; Full Name\n1; José\n2; \"Ann\" \n",
        "id\tfull_name\n\n1\tJosé\n\t\n  \n2\tAnn\n",
        "sep=|\nid|full_name\n1|José\n2|Ann\n",
        "Staff,\n,\nid,full_name\n1,José\n2,Ann\n,\n",
        "Staff, March\nid;full_name\n1;José\n2;Ann\n",
        "# Exported today\n# by Bo\n\"id\",\"full_name\"\n\"1\",\"José\"\n\"2\",\"Ann\"\n",
        "id,full_name,\n1,José,\n2,Ann,\n",
        "id,full_name\n1,José,\n2,Ann,\n",
    ] {
        assert_eq!(bodies(file, ""), MESSAGES, "{file:?}");
        assert_eq!(bodies(file, "--key-field Full_Name --id-field ID"), MESSAGES, "{file:?}");
    }
}

#[test]
fn utf16_and_windows_1252_give_the_same_messages() {
    for text in [CLEAN.to_owned(), format!("\u{feff}{CLEAN}")] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(bodies(text.encode_utf16().flat_map(order).collect::<Vec<_>>(), ""), MESSAGES);
        }
    }
    assert_eq!(bodies(b"id,full_name\n1,Jos\xe9\n2,Ann\n", ""), MESSAGES);
}

#[test]
fn first_accent_is_read_rightly_however_late_and_wherever_a_chunk_ends() {
    for accent in ["é".as_bytes(), b"\xe9"] {
        for offset in 3 * CHUNK - 2..=3 * CHUNK {
            let file = [b"a,b\n1,", &b"x".repeat(offset - 6)[..], accent, b"\n"].concat();
            assert!(bodies(file, "")[0].ends_with("xé\"}"));
        }
    }
}

#[test]
fn mixed_or_unknown_encodings_are_refused() {
    let filler = format!("1,{}\n", "x".repeat(3 * CHUNK));
    for (early, late) in [("é".as_bytes(), &b"\xe9"[..]), (b"\xe9", "é".as_bytes())] {
        refused(
            [b"a,b\n1,", early, b"\n", filler.as_bytes(), b"2,", late, b"\n"].concat(),
            "",
            4,
            "--encoding",
        );
    }
    let russian = b"a,b\n1,\xcc\xee\xf1\xea\xe2\xe0\n";
    refused(russian, "", 2, "--encoding");
    assert_eq!(bodies(russian, "--encoding windows-1251"), [r#"{"a":"1","b":"Москва"}"#]);
    refused(b"\xff\xfea\0\n\0\0\xd8", "", 2, "UTF-16LE");
    refused(b"\x1f\x8b\x08", "", 1, "compressed");
    refused(b"PK\x03\x04", "", 1, "workbook");
}

#[test]
fn failed_read_is_not_taken_for_the_end_of_the_file() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("disk gone"))
        }
    }
    for start in ["", CLEAN, "{}\n"] {
        assert!(stream(start.as_bytes().chain(Broken), "").unwrap_err().to_string().contains("disk gone"));
    }
}

#[test]
fn headers_are_normalised_unless_camel_case_or_kept() {
    let file = " Order  ID ,unitPrice,NOTE\na,b,c\n";
    assert_eq!(bodies(file, ""), [r#"{"order_id":"a","unitPrice":"b","note":"c"}"#]);
    assert_eq!(bodies(file, "--keep-headers"), [r#"{" Order  ID ":"a","unitPrice":"b","NOTE":"c"}"#]);
    refused("Id,ID\na,b\n", "", 1, "two columns");
    refused(CLEAN, "--key-field name", 1, r#"has "id", "full_name""#);
}

#[test]
fn quoted_cells_keep_their_content_and_records_know_their_line() {
    let file = "a,b\r\n\" x, \"\"y\"\"\r\nz\",5\" nail\r\n\r\nk,007\r\n";
    assert_eq!(bodies(file, "")[0], r#"{"a":" x, \"y\"\nz","b":"5\" nail"}"#);
    let last = read(file, "--key-field a --id-field b").unwrap().remove(1);
    assert_eq!((last.line, last.key.as_deref(), last.id.as_deref()), (5, Some("k"), Some("007")));
}

#[test]
fn broken_or_ambiguous_tables_are_refused_with_the_way_out() {
    for (file, line, words) in [
        ("a,b\nx,\"y\nz,w\n", 2, "never closed"),
        ("a,b\nx,\"y\"z\n", 2, "text follows"),
        ("a,b\nx,y\nz\n", 3, "expected 2 cells, found 1"),
        ("a,b,c\nx,y,\nx,1,5,\n", 3, "expected 3 cells, found 4"),
        ("a,b\nx,y,z\nx,y,z\n", 2, "does not name"),
        (",b\nx,y\nz,w\n", 2, "does not name"),
        ("a,b;c\nx,y;z\n", 1, "--separator"),
        ("e1,173688\ne2,173689\n", 1, "looks like data"),
        ("name\nAnn\nLee, Bo\n", 3, "--header-line"),
        ("Staff\n\nname\nAnn\n", 1, "--header-line"),
        ("a,b\n(kg),$\n1,2\n", 2, "--keep-rows"),
        ("a,b\nx,2\nTotal,2\n", 3, "--keep-rows"),
        ("a,b\nx,2\n\u{feff}a,b\n", 3, "--keep-rows"),
    ] {
        refused(file, "", line, words);
    }
    refused("a,b\n,y\n", "--key-field a", 2, "is empty");
}

#[test]
fn options_settle_an_ambiguous_table() {
    assert_eq!(bodies("a,b;c\nx,y;z\n", "--separator ;"), [r#"{"a,b":"x,y","c":"z"}"#]);
    assert_eq!(bodies("\"x\" y\n2023,2024\na,b\n", "--header-line 2"), [r#"{"2023":"a","2024":"b"}"#]);
    assert_eq!(bodies("a,b\nTotal,2\n", "--keep-rows"), [r#"{"a":"Total","b":"2"}"#]);
    assert_eq!(bodies("By,Bo,\na,b,c\nx,y,z\n", "--id-field a"), [r#"{"a":"x","b":"y","c":"z"}"#]);
    assert_eq!(bodies("Staff\n\nname\nAnn\n", "--id-field name"), [r#"{"name":"Ann"}"#]);
}

#[test]
fn file_without_records_gives_none() {
    for file in ["", "\u{feff}\r\n", "a,b\n", " [ ] "] {
        assert!(bodies(file, "").is_empty());
    }
}

#[test]
fn numbers_keep_their_digits() {
    let exact = ["12345678901234567890.10", "-0.10", "1E+400"];
    assert_eq!(typed("number", &exact, ""), exact);
    let cells = ["1.234", "1.234,50", "(0,75)", "1\u{a0}200-", "+007", ",5"];
    assert_eq!(typed("number", &cells, ""), ["1234", "1234.50", "-0.75", "-1200", "7", "0.5"]);
    assert_eq!(bodies("a,b\n1.234,\n", "--column a:number --column b:number"), [r#"{"a":1.234,"b":null}"#]);
}

#[test]
fn unclear_numbers_are_refused() {
    refused("a;b\n1.234;x\n", "--column a:number", 2, "--decimal");
    refused("a;b\n1.5;x\n1,5;x\n", "--column a:number", 3, "--decimal");
    assert_eq!(typed("number", &["1.234"], "--decimal point"), ["1.234"]);
    for cell in ["NaN", "$5", "5%", "1,23,4", "1e", "-", ".", "--1", "1 2"] {
        refused(format!("a;b\n{cell};x\n"), "--column a:number", 2, "not a number");
    }
}

#[test]
fn times_become_utc_instants() {
    let cells = [
        "2024-02-01T15:30:00+01:00",
        "2024-02-01 14:30:00 UTC",
        "2024/02/01 09:30",
        "1 Feb 2024 2:30 PM +0000",
        "01.02.2024 09:30:00",
    ];
    assert_eq!(
        typed("time", &cells, "--utc-offset -05:00 --date-order day-first"),
        ["2024-02-01T14:30:00Z"; 5]
    );
    let settled_below = typed("time", &["1/2/2024", "1/31/2024 12:05 AM"], "--utc-offset Z");
    assert_eq!(settled_below, ["2024-01-02T00:00:00Z", "2024-01-31T00:05:00Z"]);
}

#[test]
fn unclear_times_are_refused() {
    refused("a\n2024-02-01 10:00\n", "--column a:time", 2, "--utc-offset");
    let flags = "--column a:time --utc-offset Z";
    refused("a\n01/02/2024\n", flags, 2, "--date-order");
    refused("a\n31/01/2024\n01/31/2024\n", flags, 3, "--date-order");
    for cell in ["45323", "31/01/24", "2024-02-30", "2024-02-01 10:00 EST", "2024-02-01 10:00:99"] {
        refused(format!("a\n{cell}\n"), flags, 2, "not a time");
    }
}

#[test]
fn bool_and_json_cells_are_checked() {
    assert_eq!(typed("bool", &["TRUE", "no", "1"], ""), ["true", "false", "true"]);
    assert_eq!(typed("json", &[r#"{"b": 1e400}"#], ""), [r#"{"b": 1e400}"#]);
    refused("a\nmaybe\n", "--column a:bool", 2, "not true");
    refused("a;b\n1,\"c\":2;x\n", "--column a:json", 2, "not JSON");
}

#[test]
fn json_keeps_the_bytes_it_was_written_with() {
    let values =
        [r#"{"z": 1e400, "a":0.10000000000000001}"#, "{\r\n \"s\": \"]\\\"\\u00e9\"\r\n}", "[1]", "-0.0"];
    assert_eq!(bodies(values.join("\r\n\n"), ""), values);
    assert_eq!(bodies(format!("\u{feff} [{}]\n", values.join(" ,\n")), ""), values);
    assert_eq!(bodies("[1]\n[2]\n", "--format jsonl"), ["[1]", "[2]"]);
}

#[test]
fn json_key_is_one_string_or_number() {
    let file = r#"{"Case":12345678901234567890123,"x":1e400,"id":"\u00e9"}"#;
    let record = read(file, "--key-field case --id-field id").unwrap().remove(0);
    assert_eq!((record.key.as_deref(), record.id.as_deref()), (Some("12345678901234567890123"), Some("é")));
    for bad in ["{}", "[]", r#"{"k":null}"#, r#"{"k":""}"#, r#"{"k":[1]}"#, r#"{"k":1,"k":2}"#] {
        refused(format!("{{\"k\":1}}\n{bad}"), "--key-field k", 2, "--key-field");
    }
}

#[test]
fn broken_json_is_refused_at_its_line() {
    for (file, line, words) in [
        ("{}\r{\"a\":NaN}\r", 2, "expected value at \"NaN"),
        ("{}\n{\"a\":1\n{}\n", 2, "on line 3"),
        ("{},\n{}\n", 1, "comma"),
        ("[{},\n]", 2, "comma"),
        ("[{},\n{}", 2, "never closed"),
        ("[1]\n[2]\n", 2, "--format jsonl"),
        ("// note\n{\"a\":1}\n", 1, "JSON"),
    ] {
        refused(file, "", line, words);
    }
    refused("{}", "--column a:number", 1, "is for CSV");
}

#[test]
fn json_deeper_than_127_is_refused() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(bodies(nested(127), "--format jsonl").len(), 1);
    assert_eq!(bodies(nested(128), "--format json").len(), 1);
    refused(nested(128), "--format jsonl", 1, "nested");
    refused(format!("a\n{}", nested(127)), "--column a:json", 2, "nested");
}

#[test]
fn endless_record_is_refused_without_reading_it_all() {
    for start in ["a,b\nx,\"", "{}\n{\"a\":\""] {
        let error = stream(start.as_bytes().chain(io::repeat(b'x')), "").unwrap_err().to_string();
        assert!(error.starts_with("line 2: the record is over 16 MiB"), "{error}");
    }
    assert!(stream(b"a,b\n".chain(io::repeat(b',')), "").is_err());
    refused(format!("a,b\nx,{}", "\u{1}".repeat(MAX_RECORD / 6)), "", 2, "16 MiB");
}

#[test]
fn bad_option_values_say_what_was_expected() {
    for flags in ["--column a", "--column a:int", "--format xml", "--separator é", "--utc-offset CET"] {
        assert!(parse(flags).unwrap_err().to_string().contains("expected"), "{flags}");
    }
}

#[test]
fn damaged_file_gives_valid_json_or_an_error() {
    let table = "sep=;\nTitlé\nn;t;j\n1.234,5e1;31/01/2024 2:30 PM;\"{\"\"a\"\":[1]}\"\n";
    let typed = "--column n:number --column t:time --column j:json --utc-offset Z";
    for (file, flags) in [(table, typed), (table, ""), ("[{\"k\":\"é\\n\"},\n{\"k\":-1}]", "--key-field k")]
    {
        let options = parse(flags).unwrap();
        for at in 0..file.len() {
            for byte in *b"\"\\,;\n\r0-]{ \0\xe9" {
                let mut damaged = file.as_bytes().to_vec();
                damaged[at] = byte;
                for record in
                    records(Box::new(Cursor::new(damaged)), &options).into_iter().flatten().flatten()
                {
                    serde_json::from_slice::<&serde_json::value::RawValue>(&record.body).unwrap();
                }
            }
        }
    }
}
