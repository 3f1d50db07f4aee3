//! One field of an envelope, and what its name and its value conventionally mean.

use reqwest::StatusCode;
use serde_json::Value;

/// Values that mean success.
const SUCCESS_WORDS: [&str; 10] = [
    "ok",
    "success",
    "successful",
    "succeeded",
    "succeed",
    "none",
    "noerror",
    "成功",
    "操作成功",
    "请求成功",
];
/// Values that mean failure.
const FAILURE_WORDS: [&str; 7] = ["error", "err", "fail", "failed", "failure", "ko", "partial"];

/// Words that can stand before `code` or `status` in the name of a request's own outcome.
const OUTCOME_WORDS: [&str; 13] = [
    "", "status", "ret", "return", "result", "response", "resp", "rsp", "res", "request", "http",
    "api", "biz",
];
/// Words that start the name of a cursor.
const POSITION_WORDS: [&str; 7] = ["next", "prev", "first", "last", "start", "end", "after"];

/// What a field is for, as far as its name shows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It describes an error, and is empty if there is none.
    Error,
    /// It is true if the request succeeded.
    Success,
    /// It is true if the records are incomplete.
    Incomplete,
    /// It is a code or a word for the outcome. Each API has its own values.
    Status,
    /// It is a code that may describe either the outcome or the data, such as `language_code`.
    UnclearStatus,
    /// It is the text of an error. Some APIs also fill it when they succeed.
    ErrorMessage,
    /// It is text for people.
    Message,
    /// It is true, or has a value, if there is another page.
    More,
    /// It is true on the last page.
    Last,
    /// It counts the pages.
    PageCount,
    /// It counts the records of all pages.
    RecordCount,
    Other,
}

impl Role {
    /// Returns the role of the field `name`, in any letter case and with any word separators.
    pub(super) fn of(name: &str) -> Self {
        let name = normalize(name);
        match name.as_str() {
            "error" | "errors" | "err" | "errcode" | "errorcode" | "errno" | "errorno"
            | "errorid" | "errorname" | "errortype" | "errorlist" | "errorinfo" | "errordetail"
            | "errordetails" | "failures" | "exception" | "exceptions" | "fault" | "haserror"
            | "haserrors" | "iserror" => Self::Error,
            "errmsg" | "errormsg" | "errormessage" | "errormessages" | "errordescription"
            | "errordesc" | "errortext" | "errorreason" => Self::ErrorMessage,
            "ok" | "success" | "successful" | "succeeded" | "issuccess" => Self::Success,
            "timedout" | "incompleteresults" | "partial" | "partialresults" => Self::Incomplete,
            "ret" | "rc" | "stat" | "state" | "result" | "outcome" => Self::Status,
            "reason" | "detail" | "info" => Self::Message,
            "more" | "hasmore" | "hasmorepages" | "moreresults" | "hasnext" | "hasnextpage"
            | "istruncated" | "truncated" | "odatanextlink" | "continuationtoken" => Self::More,
            "last" | "islast" | "islastpage" | "done" => Self::Last,
            "pages" | "pagecount" | "totalpages" | "totalpage" | "lastpage" => Self::PageCount,
            "total" | "totalcount" | "totalitems" | "totalresults" | "totalrecords"
            | "totalelements" => Self::RecordCount,
            "next" | "nexturl" | "nexturi" | "nextlink" | "nextcursor" | "nexttoken"
            | "nextoffset" => Self::More,
            _ if name.starts_with("nextpage") => Self::More,
            // A field such as `last_code` is a place in the records, and differs on every page.
            _ if POSITION_WORDS.iter().any(|word| name.starts_with(word)) => Self::Other,
            _ if name.ends_with("message") || name.ends_with("msg") => Self::Message,
            _ => match name.strip_suffix("code").or_else(|| name.strip_suffix("status")) {
                Some(subject) if OUTCOME_WORDS.contains(&subject) => Self::Status,
                Some(_) => Self::UnclearStatus,
                None => Self::Other,
            },
        }
    }
}

/// Returns whether an object called `name` describes the response, and is not data of its own.
pub(super) fn is_metadata(name: &str) -> bool {
    let name = normalize(name);
    let parts = ["meta", "head", "status", "result", "resp", "pag", "link", "cursor", "shards"];
    name == "info" || parts.iter().any(|part| name.contains(part))
}

/// Returns `name` in lower case, with only its letters and digits.
fn normalize(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// A field of an envelope.
pub(super) struct Field {
    /// The names that lead to it, such as `/meta/code`.
    pub(super) path: String,
    pub(super) role: Role,
    pub(super) value: Value,
}

impl Field {
    /// Returns the value as text in lower case, so that `0` and `"0"` are equal.
    pub(super) fn text(&self) -> String {
        lowercase_text(&self.value)
    }

    /// Returns whether the value is a word, or the HTTP status, that means success.
    pub(super) fn says_success(&self) -> bool {
        is_success_word(&self.text()) || (self.role == Role::Status && self.text() == "200")
    }

    /// Returns whether the value is empty or zero, or means success.
    pub(super) fn is_harmless(&self) -> bool {
        is_harmless(&self.value) || (self.role == Role::Success && self.text() == "true")
    }

    /// Returns whether the field reports an error, whatever the rest of the page says.
    pub(super) fn reports_error(&self) -> bool {
        let text = self.text();
        match self.role {
            Role::Error => !self.is_harmless(),
            Role::Success => text == "false" || text == "0",
            Role::Incomplete => text == "true",
            Role::Status => text == "false" || FAILURE_WORDS.contains(&text.as_str()),
            Role::UnclearStatus => text == "error",
            _ => false,
        }
    }

    /// Returns whether the field is a code that, as an HTTP status, would be an error.
    pub(super) fn is_http_error(&self) -> bool {
        let is_error = |status: StatusCode| status.is_client_error() || status.is_server_error();
        self.role == Role::Status && self.text().parse().is_ok_and(is_error)
    }

    /// Returns whether the field says that there are more than the `record_count` of its page.
    pub(super) fn announces_more(&self, record_count: usize) -> bool {
        let number = self.text().parse::<usize>().unwrap_or(0);
        match self.role {
            Role::More => !is_empty(&self.value),
            Role::Last => self.value == false,
            Role::PageCount => number > 1,
            Role::RecordCount => number > record_count,
            _ => false,
        }
    }
}

fn lowercase_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_lowercase(),
        other => other.to_string(),
    }
}

fn is_success_word(text: &str) -> bool {
    SUCCESS_WORDS.contains(&normalize(text).as_str())
}

/// Returns whether `value` is null, false, zero or blank, or contains only such values.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(fields) => fields.values().all(is_empty),
        _ => {
            let text = lowercase_text(value);
            matches!(text.as_str(), "false" | "no" | "null")
                || text.bytes().all(|digit| digit == b'0')
        }
    }
}

/// Returns whether `value` is empty or means success, or is an object of such values.
pub(super) fn is_harmless(value: &Value) -> bool {
    if let Value::Object(fields) = value {
        return fields.values().all(is_harmless);
    }
    let text = lowercase_text(value);
    is_empty(value) || is_success_word(&text) || text == "200"
}
