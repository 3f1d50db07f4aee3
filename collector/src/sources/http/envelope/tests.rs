//! Tests of the envelopes that real APIs send.

use super::*;

const RECORDS: &str = r#"[{"id":1,"error":"a record may have any field"}]"#;

/// Returns the envelope of a page with `fields`, and with `records` in the field `data`.
fn envelope(fields: &str, records: &str) -> Envelope {
    let separator = if fields.is_empty() { "" } else { "," };
    let text = format!("{{{fields}{separator}\"data\":{records}}}");
    Envelope::read(Some(serde_json::from_str(&text).unwrap()), "/data")
}

/// Returns the failure of a page without records, which follows a good page.
fn failure_after(good_fields: &str, fields: &str, records: &str) -> Option<String> {
    let good = envelope(good_fields, RECORDS);
    let mut good_pages = GoodPages::default();
    assert_eq!(good.failure(&good_pages), None, "{good_fields}");
    good_pages.add(&good);
    envelope(fields, records).failure(&good_pages)
}

#[test]
fn a_reported_error_fails_even_a_page_with_records() {
    for (fields, quoted) in [
        (r#""errors":[{"message":"one shard did not answer"}]"#, "one shard did not answer"),
        (r#""Error":{"code":7}"#, r#"{"code":7}"#),
        (r#""error":"busy""#, "busy"),
        (r#""errcode":45009,"errmsg":"quota""#, "quota"),
        (r#""error_message":"busy""#, "busy"),
        (r#""success":false,"msg":"later""#, "later"),
        (r#""ok":0"#, "ok"),
        (r#""meta":{"status":"ERROR"}"#, "meta/status"),
        (r#""code":503,"message":"partial""#, "503"),
        (r#""timed_out":true"#, "timed_out"),
        (r#""status":false,"message":"expired""#, "expired"),
        (r#""errorList":["busy"]"#, "busy"),
        (r#""error_id":502,"error_name":"throttled""#, "throttled"),
        (r#""_shards":{"failed":1,"failures":[{"shard":3}]}"#, "_shards/failures"),
        (r#""search_status":"error""#, "search_status"),
    ] {
        let failure = envelope(fields, RECORDS).failure(&GoodPages::default());
        assert!(failure.is_some_and(|failure| failure.contains(quoted)), "{fields}");
    }
    assert!(envelope(r#""code":429"#, "null").failure(&GoodPages::default()).is_some());
}

#[test]
fn fields_that_report_no_error_are_accepted() {
    for fields in [
        r#""errors":[],"error":null,"err":false"#,
        r#""error":{"code":0,"message":""}"#,
        r#""errcode":"00000","errmsg":"all is well""#,
        r#""success":true,"status":"OK","code":200"#,
        r#""code":404,"name":"Kenya""#,
        r#""statistics":{"errors":3}"#,
        r#""language_code":"ko","order_status":"failed""#,
        r#""area_code":415,"message":"Welcome""#,
        r#""error":"no","err":"null","errno":0.0,"errorCode":"NO_ERROR""#,
        r#""errmsg":"操作成功""#,
    ] {
        assert_eq!(envelope(fields, RECORDS).failure(&GoodPages::default()), None, "{fields}");
    }
}

#[test]
fn a_page_without_records_fails_if_its_verdict_differs() {
    for (good, last) in [
        (r#""code":0"#, r#""code":429"#),
        (r#""code":1"#, r#""code":0"#),
        (r#""retCode":"A0""#, r#""retCode":"B7""#),
        (r#""header":{"status":"OK"}"#, r#""header":{"status":"OVER_QUERY_LIMIT"}"#),
        (r#""ergebnis":"ok""#, r#""ergebnis":"gedrosselt""#),
        (r#""message":"success""#, r#""message":"slow down""#),
        ("", r#""code":10001"#),
        (r#""info":{"code":0}"#, r#""info":{"code":5}"#),
        (r#""gatewayCode":0"#, r#""gatewayCode":7"#),
        (r#""gatewayCode":"A0""#, r#""gatewayCode":"B7","msg":"slow down""#),
    ] {
        for records in ["null", "[ ]"] {
            assert!(failure_after(good, last, records).is_some(), "{last}");
        }
    }
    assert!(failure_after("", r#""message":"slow down""#, "null").is_some());
}

#[test]
fn a_page_without_records_is_the_end_if_its_verdict_is_the_same() {
    for (good, last) in [
        (r#""code":0,"page":1,"count":200"#, r#""code":0,"page":2,"count":0"#),
        (r#""code":200,"msg":"ok""#, r#""code":"200","msg":"no more data""#),
        (r#""errcode":0,"errmsg":"ok""#, r#""errcode":0,"errmsg":"no more data""#),
        (r#""has_more":true,"request_id":"a""#, r#""has_more":false,"request_id":"b""#),
        (r#""message":"1 found""#, r#""message":"0 found""#),
        (r#""code":0"#, ""),
        (r#""last_code":"EUR""#, r#""last_code":null"#),
        (r#""zip_code":"10115""#, r#""zip_code":null"#),
        (r#""trace_code":"a1","pageCode":1"#, r#""trace_code":"b2","pageCode":2"#),
    ] {
        for records in ["null", "[]"] {
            assert_eq!(failure_after(good, last, records), None, "{last}");
        }
    }
}

#[test]
fn every_object_on_the_way_to_the_records_is_part_of_the_envelope() {
    for text in [r#"{"errors":["a"],"data":null}"#, r#"{"data":{"error":"a","items":[{}]}}"#] {
        let envelope = Envelope::read(serde_json::from_str(text).ok(), "/data/items");
        assert!(envelope.failure(&GoodPages::default()).is_some(), "{text}");
    }
}

#[test]
fn finds_the_field_that_announces_more_pages() {
    for (fields, expected) in [
        (r#""count":1,"has_more":true,"pages":9"#, Some("/has_more")),
        (r#""nextPageToken":"a""#, Some("/nextPageToken")),
        (r#""pageInfo":{"hasNextPage":true}"#, Some("/pageInfo/hasNextPage")),
        (r#""_links":{"next":{"href":"/b"}}"#, Some("/_links/next")),
        (r#""meta":{"total":2}"#, Some("/meta/total")),
        (r#""isLast":false"#, Some("/isLast")),
        (r#""next":null,"has_more":false,"total":1,"total_pages":1,"next_update":5"#, None),
    ] {
        assert_eq!(envelope(fields, RECORDS).field_announcing_more(1), expected, "{fields}");
    }
}
