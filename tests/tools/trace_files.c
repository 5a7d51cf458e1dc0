/* trace_files.c - traces as people have them read like the clean file, or are refused by line. */
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/test.h"
#include "tests/tools/cases.h"
#include "tests/tools/child.h"
#include "tools/trace/trace.h"

#define BOM "\xef\xbb\xbf"
#define REQUEST(time, input, output, ids) \
	"{\"timestamp\": " time ", \"input_length\": " input ", \"output_length\": " output \
	", \"hash_ids\": [" ids "]}"
#define FIRST REQUEST("0", "1300", "5", "7, 8, 9")
#define SECOND REQUEST("1500", "1024", "60", "7, 3")
#define THIRD REQUEST("4000", "2000", "0", "7, 8, 4, 5")
#define WITH_IDS(a, b, c, d, e, f) \
	REQUEST("0", "1300", "5", a "," b "," c) \
	"\n" REQUEST("1500", "1024", "60", a "," d) "\n" REQUEST("4000", "2000", "0", \
								 a "," b "," e "," f)
#define HEADER "TIMESTAMP,ContextTokens,GeneratedTokens\n"
#define T0 "2023-11-16 23:59:58.25"
#define T1 "2023-11-16 23:59:59.75"
#define T2 "2023-11-17 00:00:02.25"
#define ROWS(s) T0 s "1300" s "5\n" T1 s "1024" s "60\n" T2 s "2000" s "0\n"
#define AT_TIMES(a, b, c) HEADER a ",1300,5\n" b ",1024,60\n" c ",2000,0\n"
#define OF_LENGTHS(s, a, b, c) \
	"TIMESTAMP" s "ContextTokens" s "GeneratedTokens\n" T0 s a s "5\n" T1 s b s \
	"60\n" T2 s c s "0\n"

static int read_bytes(const void *bytes, size_t len, uint32_t block_tokens, struct kvp_trace *trace)
{
	char path[512];
	int fd, err;

	snprintf(path, sizeof(path), "%s/trace-XXXXXX", test_dir());
	fd = mkstemp(path);
	require(fd >= 0 && write(fd, bytes, len) == (ssize_t)len && !close(fd));
	err = kvp_trace_read(path, block_tokens, trace);
	require(!err || strstr(kvp_error_message(), strrchr(path, '/')));
	unlink(path);
	return err;
}

static int read_text(const char *text, struct kvp_trace *trace)
{
	return read_bytes(text, strlen(text), 0, trace);
}

/* Every sample spells the same three requests. Frees @trace. */
static void check_sample(struct kvp_trace *trace, bool lengths_only)
{
	static const struct kvp_trace_request requests[] = {
		{ 0, 0, 3, 1300, 5, true },
		{ 1.5, 3, 2, 1024, 60, false },
		{ 4, 5, 4, 2000, 0, true },
	};
	static const uint32_t shared[] = { 0, 1, 2, 0, 3, 0, 1, 4, 5 };

	require(trace->nr_requests == 3 && trace->nr_blocks == 9 && trace->max_request_blocks == 4);
	require(trace->lengths_only == lengths_only && trace->block_tokens == 512);
	require(trace->nr_distinct == (lengths_only ? 9 : 6));
	require(fabs(trace->duration_s - 4) < 1e-4);
	for (uint32_t i = 0; i < ARRAY_SIZE(shared); i++)
		require(trace->blocks[i] == (lengths_only ? i : shared[i]));
	for (uint32_t i = 0; i < ARRAY_SIZE(requests); i++) {
		const struct kvp_trace_request *got = &trace->requests[i], *want = &requests[i];

		require_msg(fabs(got->time_s - want->time_s) < 1e-4, "at %g s", got->time_s);
		require(got->first_block == want->first_block && got->nr_blocks == want->nr_blocks);
		require(got->input_tokens == want->input_tokens);
		require(got->output_tokens == want->output_tokens);
		require(got->ends_partial == want->ends_partial);
	}
	kvp_trace_free(trace);
}

// NOLINTBEGIN(bugprone-suspicious-missing-comma,clang-diagnostic-string-concatenation)
static const char *const with_ids[] = {
	FIRST "\n" SECOND "\n" THIRD "\n",
	BOM FIRST "\r\n" SECOND "\r" BOM THIRD,
	"\n \n" FIRST "\n\n\t\n" SECOND "\r\r\n" THIRD "\n\n\x1a",
	"[" FIRST "," SECOND "," THIRD "]",
	"[\n  " FIRST ",\n  " SECOND ",\n  " THIRD ",\n]\n",
	"[" FIRST "]\n[" SECOND ", " THIRD "]\n",
	"[Monday's traffic]\n\n" FIRST "\n" SECOND "\n" THIRD,
	"```json\n// a {remark}\n" FIRST "\n# another\n" SECOND "\n" THIRD "\n```\n",
	"[\n {\n  \"hash_ids\": [\n   7,\n   8,\n   9,\n  ],\n  \"Output Length\": 5,\n"
	"  \"inputLength\": 1300,\n  \"TIMESTAMP\": 0\n },\n" SECOND ",\n" THIRD "\n]",
	"{\"text\": \"a \\\" } \\\\\", \"more\": {\"hash_ids\": 1, \"x\": [NaN, -Infinity]}, "
	"\"id\": 123456789012345678901234567890, \"request_tokens\": 1, \"timestamp\": 0, "
	"\"input_length\": 1300, \"output_length\": 5, \"hash_ids\": \"[7, 8, 9]\"}\n" SECOND THIRD,
	REQUEST("\"0\"", "\" 1,300 \"", "\"5.0\"", "\"7\", \"8.0\", 9") "\n" SECOND "\n" THIRD,
	REQUEST("0.0", "1.3e3", "5.0", "7.0, 8.0, 9.0") "\n" SECOND "\n" THIRD,
	FIRST REQUEST("\"1,500\"", "1024", "60", "7, 3") THIRD,
	REQUEST("\"2023-11-16T23:59:58.25Z\"", "1300", "5",
		"7, 8, 9") "\n" REQUEST("\"" T1 "\"", "1024", "60",
					"7, 3") "\n" REQUEST("\"" T2 "\"", "2000", "0", "7,8,4,5"),
	WITH_IDS("18446744073709551615", "18446744073709551614", "-9223372036854775808",
		 "18446744073709551613", "9007199254740993", "0"),
	WITH_IDS("\"0xab\"", "\"0xAB\"", "\"9f\"", "\"1e5\"", "\"\xc3\xa9\"", "\"a b\""),
	/* Ids of a block's own tokens: the prefix tells them apart. */
	WITH_IDS("1", "1", "1", "2", "2", "1"),
	("timestamp,input_length,output_length,hash_ids\n0,1300,5,\"[7, 8, 9]\"\n"
	 "1500,1024,60,[7 3]\n4000,2000,0,\"['7', '8',\n '4', '5']\"\n"),
};

START_TEST(test_spellings_of_a_mooncake_trace_read_alike)
{
	struct kvp_trace trace;

	require_ok(read_text(with_ids[_i], &trace));
	check_sample(&trace, false);
}
END_TEST

static const char *const without_ids[] = {
	HEADER ROWS(","),
	BOM "TIMESTAMP,ContextTokens,GeneratedTokens\r\n" T0 ",1300,5\r\n\r\n" T1 ",1024,60\r" T2
	    ",2000,0",
	"sep=;\nTime stamp (UTC); context_tokens ;GENERATED TOKENS\n" ROWS(";") ";;\n",
	"timestamp\tcontexttokens\tgeneratedtokens\t\n" ROWS("\t"),
	"TIMESTAMP  ContextTokens  GeneratedTokens\n" ROWS("   "),
	"| TIMESTAMP | ContextTokens | GeneratedTokens |\n|---|---:|---:|\n|" T0 "|1300|5|\n|" T1
	"|1024|60|\n|" T2 "|2000|0|\n",
	"ContextTokens by day, November\n,,\n" HEADER ROWS(", ") "Total,4324,65\n",
	HEADER T0 ",1300,5\nGeneratedTokens,TIMESTAMP,ContextTokens\n60," T1 ",1024\n0," T2 ",2000",
	",Note,GeneratedTokens,ContextTokens,TIMESTAMP\n0,\"a, \"\"b\"\"\nc\",\"5\",\"1300\",\"" T0
	"\"\n1,caf\xe9,60,1024," T1 "\n2,,0,2000," T2 "\n",
	OF_LENGTHS(",", "1300.0", "1.024e3", "2000.000"),
	OF_LENGTHS(",", "\"1,300\"", "\"1,024.00\"", "\"2,000\""),
	OF_LENGTHS(";", "1300,0", "1.024", "2.000"),
	OF_LENGTHS(";",
		   "1\xc2\xa0"
		   "300",
		   "1'024", "2.000,00"),
	AT_TIMES("2023-11-16T23:59:58.2500000Z", "2023-11-17T01:59:59.75+02:00",
		 "2023-11-16 18:30:02.25 -0530"),
	AT_TIMES("16/11/2023 23:59:58.25", "16/11/2023 23:59:59.75", "17/11/2023 0:00:02.25"),
	AT_TIMES("11/16/2023 11:59:58.25 PM", "11/16/2023 11:59:59.75\xe2\x80\xafpm",
		 "11/17/2023 12:00:02.25 AM"),
	AT_TIMES("\"31.12.23 23:59:58,25\"", "31.12.23 23:59:59.75", "01.01.24 00:00:02.25"),
	AT_TIMES("28-Feb-2024 23:59:58.25", "28 February 2024 23:59:59.75",
		 "29/Feb/2024:00:00:02.25"),
	AT_TIMES("Thu Nov 16 23:59:58.25 2023", "Thu Nov 16 23:59:59.75 UTC 2023",
		 "\"Friday, November 17, 2023 00:00:02.25\""),
	AT_TIMES("01/02/2024 23:59:58.25", "01/02/2024 23:59:59.75", "02/02/2024 00:00:02.25"),
	AT_TIMES("01/02/2024 23:59:58.25", "01/02/2024 23:59:59.75", "01/03/2024 00:00:02.25"),
	AT_TIMES("23:59:58.25", "23:59:59.75", "00:00:02.25"),
	AT_TIMES("59:58.2", "59:59.7", "00:02.2"),
	AT_TIMES("5", "6.500", "9"),
	AT_TIMES("1700179198.25", "1700179199.75", "1700179202.25"),
	AT_TIMES("1700179198250", "1700179199750", "1700179202250"),
	AT_TIMES("1700179198250000000", "1700179199750000000", "1700179202250000000"),
	("Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,1300,5,1305\n"
	 "6.5,b,1024,60,1084\n9,a,2000,0,2000\n"),
};
// NOLINTEND(bugprone-suspicious-missing-comma,clang-diagnostic-string-concatenation)

START_TEST(test_spellings_of_an_azure_trace_read_alike)
{
	struct kvp_trace trace;

	require_ok(read_text(without_ids[_i], &trace));
	check_sample(&trace, true);
}
END_TEST

START_TEST(test_wide_encodings_read_alike)
{
	const char *text = _i & 1 ? without_ids[0] : with_ids[0];
	size_t width = _i & 2 ? 4 : 2, len = (strlen(text) + 1) * width;
	uint8_t *bytes = test_alloc(len, 1);
	struct kvp_trace trace;

	for (size_t i = 0; i < len; i++) {
		uint32_t code = i < width ? 0xfeff : (uint8_t)text[i / width - 1];

		bytes[i] = (uint8_t)(code >> 8 * (_i & 4 ? width - 1 - i % width : i % width));
	}
	require_ok(read_bytes(bytes, len, 0, &trace));
	check_sample(&trace, _i & 1);
	require_error(read_bytes(bytes, len - 1, 0, &trace), -EINVAL, "cut short");
	require_error(read_bytes(bytes + width, len - width, 0, &trace), -EINVAL,
		      "without a byte order mark");
	free(bytes);
}
END_TEST

static const struct {
	const char *text, *message;
} refusals[] = {
	{ "", "it is empty" },
	{ BOM " \r\n", "it is empty" },
	{ "[]", "it has no requests" },
	{ HEADER, "it has no requests" },
	{ "\x1f\x8b\x08", "compressed with gzip" },
	{ "PK\3\4", "xlsx" },
	{ "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer" },
	{ "\n" ROWS(","), "line 2: '" T0 ",1300,5' begins no trace" },
	{ "8, 9]}\n" SECOND, "line 1: the line ends a request" },
	{ FIRST "\n\n{\"timestamp\": 1, \"hash_ids\": [7, ", "line 3: the request is cut short" },
	{ FIRST "\n{\"timestamp\": 1, \"inp\n" THIRD, "line 2: the request is cut short" },
	{ "[\n" FIRST ",\n" SECOND "\n", "line 3: the array is cut short" },
	{ FIRST "\n{\n\"timestamp\": 1\n\"input_length\": 2}", "line 4: not valid JSON" },
	{ FIRST "\n{\"hash_ids\": [], \"hash_ids\": []}", "line 2: not valid JSON: duplicate" },
	{ FIRST "\nTraceback\n", "line 2: expected a request in braces, found 'Traceback'" },
	{ "[[7, 8]]", "line 1: expected a request in braces" },
	{ "{\"requests\": [" FIRST "]}", "line 1: the request has no input_length; expected" },
	{ "{\"input_length\": 5}", "line 1: the request has no hash_ids" },
	{ FIRST "\n{\"input_length\": 5, \"hash_ids\": [1]}",
	  "line 2: the request has no timestamp" },
	{ "{\"input_length\": 5, \"hash_ids\": [1]}\n" SECOND,
	  "line 2: the request has timestamp" },
	{ "{\"input_length\": 5, \"hash_ids\": 1}", "line 1: hash_ids '1' is not a list" },
	{ FIRST "\r" REQUEST("1", "-5", "1", "1"), "line 2: input_length '-5' is negative" },
	{ REQUEST("1", "5", "2.5", "1"), "line 1: output_length '2.5' is not a whole number" },
	{ REQUEST("1", "null", "1", "1"), "line 1: input_length 'null' is not a number" },
	{ REQUEST("1", "4294967297", "1", "1"), "line 1: input_length '4294967297' is too large" },
	{ REQUEST("NaN", "5", "1", "1"), "line 1: timestamp 'NaN' is not a number" },
	{ REQUEST("1", "5", "1", "null"), "line 1: hash_ids has 'null' in place of an id" },
	{ REQUEST("1", "5", "1", "NaN"), "line 1: hash_ids has 'NaN' in place of an id" },
	{ REQUEST("1", "5", "1", "1.5"), "a fraction or a rounded id" },
	{ REQUEST("1", "5", "1", "1.8446744073709552e19"), "a fraction or a rounded id" },
	{ REQUEST("1", "5", "1", "9007199254740993.0"), "a fraction or a rounded id" },
	{ REQUEST("1", "\"5\\u00007\"", "1", "1"),
	  "line 1: input_length is too long, or has a NUL" },
	{ AT_TIMES(T0, "2023-11-16 10:00+99:00", T2),
	  "line 3: TIMESTAMP '2023-11-16 10:00+99:00' is not" },
	{ AT_TIMES("1:.5", "2:00.5", "3:00.5"), "line 2: TIMESTAMP '1:.5' is not" },
	{ "TIMESTAMP,ContextTokens\n", "line 1: the header has no GeneratedTokens" },
	{ "ContextTokens,GeneratedTokens,context_tokens\n", "line 1: column 3, 'context_tokens'" },
	{ HEADER ROWS(",") T2 ",13", "line 5: the row is cut short" },
	{ HEADER ROWS(";"), "line 2: the row is cut short, or has another separator" },
	{ HEADER T0 ",1,300,5\n", "line 2: 4 fields, but the header has 3" },
	{ "ContextTokens,GeneratedTokens,Note\n9,5,\n1,300,5,\n", "line 3: 4 fields" },
	{ HEADER "\n" T0 ",\"1300,5\n" ROWS(","), "line 3: a quote is opened and never closed" },
	{ OF_LENGTHS(",", "1", "", "3"), "line 3: ContextTokens is empty" },
	{ OF_LENGTHS(",", "1", "2", "-3"), "line 4: ContextTokens '-3' is negative" },
	{ OF_LENGTHS(",", "1.300", "2", "3"), "line 2: ContextTokens '1.300' is not a whole" },
	{ OF_LENGTHS(";", "2.000", "2", "3"),
	  "line 2: ContextTokens '2.000' could have thousands" },
	{ OF_LENGTHS(";", "1.234.5", "2", "3"), "line 2: ContextTokens '1.234.5' is not a number" },
	{ OF_LENGTHS(",", "0x10", "2", "3"), "line 2: ContextTokens '0x10' is not a number" },
	{ AT_TIMES(T0, "#REF!", T2), "line 3: TIMESTAMP '#REF!' is not a number or a time" },
	{ AT_TIMES(T0, "2023-02-30 10:00", T2), "line 3: TIMESTAMP '2023-02-30 10:00' is not" },
	{ AT_TIMES(T0, "2023-11-16 25:00", T2), "line 3: TIMESTAMP '2023-11-16 25:00' is not" },
	{ AT_TIMES(T0, T1, "45246.7"), "line 4: TIMESTAMP '45246.7' is not written like" },
	{ AT_TIMES("16/11/2023", "16/11/2023", "11/17/2023"),
	  "line 4: its date is not written like" },
	{ "input_length,hash_ids\n5,[1, 2]\n", "line 2: 3 fields, but the header has 2" },
	{ "input_length,hash_ids\n5,[1 2", "line 2: the list in hash_ids is cut short" },
	{ "input_length,hash_ids\n5,[1 ... 9]", "line 2: hash_ids has '...' in place of an id" },
};

START_TEST(test_refusal_names_the_line_and_the_cause)
{
	struct kvp_trace trace;

	require_error(read_text(refusals[_i].text, &trace), -EINVAL, refusals[_i].message);
	require(!trace.requests && !trace.blocks);
}
END_TEST

START_TEST(test_what_is_no_file_is_named)
{
	struct kvp_trace trace;
	char path[700];

	require_error(kvp_trace_read(test_dir(), 0, &trace), -EISDIR, "is a folder");
	snprintf(path, sizeof(path), "%s/%0200d/%0200d/absent", test_dir(), 0, 0);
	require_error(kvp_trace_read(path, 0, &trace), -ENOENT, "/absent: cannot read it: No such");
}
END_TEST

static const struct {
	const char *text, *note;
} remarkable[] = {
	{ "\nMonday\n" FIRST, "line 2: skipped as a title: 'Monday'" },
	{ HEADER ROWS(",") "Total,1,2", "line 5: skipped as a row of totals" },
	{ SECOND "\n" FIRST, "line 2: time goes back" },
	{ FIRST "\n" REQUEST("1", "5", "1", "1, 2"), "line 2: 2 ids do not fit 5 tokens" },
	{ REQUEST("1", "70", "1", "1, 2, 3, 4, 5"), "fit blocks of 16 tokens" },
	{ AT_TIMES("1", "2", "3"), "read as seconds" },
	{ AT_TIMES("1/2/2024", "1/2/2024", "2/2/2024"), "more than one reading" },
};

START_TEST(test_a_choice_that_was_made_is_noted)
{
	struct kvp_trace trace;

	require_ok(read_text(remarkable[_i].text, &trace));
	require(trace.nr_notes == 1);
	assert_contains(trace.notes[0], remarkable[_i].note);
	kvp_trace_free(&trace);
}
END_TEST

START_TEST(test_columns_that_are_not_read_are_mentioned)
{
	char commas[300] = "", text[1024];
	struct kvp_trace trace;

	memset(commas, ',', sizeof(commas) - 1);
	snprintf(text, sizeof(text), "input_length%soutput_length\n5%s1\n", commas, commas);
	require_error(read_text(text, &trace), -EINVAL, "among the first 256");
	snprintf(text, sizeof(text), "input_length,output_length%shash_ids\n5,1%s7\n", commas,
		 commas);
	require_ok(read_text(text, &trace));
	assert_contains(trace.notes[0], "only the first 256 of its 301 columns");
	kvp_trace_free(&trace);
}
END_TEST

START_TEST(test_block_size_decides_what_is_partial)
{
	static const char text[] = REQUEST("0", "300", "1", "1, 2, 3") "\n" REQUEST(
		"0", "250", "1", "1, 2, 4") "\n" REQUEST("0", "250", "1",
							 "1, 2") "\n" REQUEST("0", "0", "1", "");
	struct kvp_trace trace;

	require_ok(read_bytes(text, strlen(text), 100, &trace));
	require(!trace.nr_notes && trace.block_tokens == 100 && !trace.requests[3].nr_blocks);
	for (int i = 0; i < 4; i++)
		require(trace.requests[i].ends_partial == (i == 1));
	kvp_trace_free(&trace);

	require_ok(read_bytes(without_ids[0], strlen(without_ids[0]), 100, &trace));
	require(!trace.nr_notes && trace.nr_blocks == 13 + 11 + 20);
	kvp_trace_free(&trace);
}
END_TEST

/* More than a pipe holds, and than any array starts with. */
START_TEST(test_standard_input_may_be_a_pipe)
{
	enum {
		NR_REQUESTS = 3000
	};
	int ends[2], saved = dup(STDIN_FILENO);
	struct kvp_trace trace;
	pid_t writer;

	require(saved >= 0 && !pipe(ends));
	writer = fork();
	if (!writer) {
		for (int i = 0; i < NR_REQUESTS; i++)
			dprintf(ends[1], REQUEST("%d", "1024", "1", "-1, %d") "\n", i, i % 2000);
		_exit(0);
	}
	require(writer > 0 && !close(ends[1]) && dup2(ends[0], STDIN_FILENO) == STDIN_FILENO);
	require_ok(kvp_trace_read("-", 0, &trace));
	require(waitpid(writer, NULL, 0) == writer && trace.nr_requests == NR_REQUESTS);
	for (uint32_t i = 0; i < NR_REQUESTS; i++)
		require(kvp_trace_blocks(&trace, &trace.requests[i])[1] == i % 2000 + 1);
	kvp_trace_free(&trace);
	require_error(kvp_trace_read("-", 0, &trace), -EINVAL, "standard input: it is empty");
	require(dup2(saved, STDIN_FILENO) == STDIN_FILENO && !close(saved) && !close(ends[0]));
}
END_TEST

START_TEST(test_json_cut_anywhere_is_refused_or_whole_requests)
{
	const char *text = with_ids[0];

	for (size_t len = 1; len < strlen(text); len++) {
		bool between = text[len - 1] == '}' || text[len - 1] == '\n';
		struct kvp_trace trace;

		if (between)
			require_ok(read_bytes(text, len, 0, &trace));
		else
			require_error(read_bytes(text, len, 0, &trace), -EINVAL, "cut short");
		kvp_trace_free(&trace);
	}
}
END_TEST

START_TEST(test_damaged_samples_give_a_sound_trace_or_a_message)
{
	static const char marks[] = "\"\\{}[],;:.-\n 09eT";
	uint64_t random = test_seed(0);

	for (int round = 0; round < 2000; round++) {
		const char *sample = round & 1 ? with_ids[round / 2 % ARRAY_SIZE(with_ids)] :
						 without_ids[round / 2 % ARRAY_SIZE(without_ids)];
		uint32_t len = (uint32_t)strlen(sample);
		struct kvp_trace trace;
		char text[1024];
		int err;

		memcpy(text, sample, len + 1);
		for (uint32_t i = kvp_random_below(&random, 3); i < 3; i++)
			text[kvp_random_below(&random, len)] =
				marks[kvp_random_below(&random, sizeof(marks) - 1)];
		err = read_bytes(text, len - kvp_random_below(&random, 8), 0, &trace);
		require_msg(!err || err == -EINVAL, "%d for %s", err, text);
		require(err || (trace.nr_requests && isfinite(trace.duration_s)));
		for (uint64_t i = 0; i < trace.nr_blocks; i++)
			require(trace.blocks[i] < trace.nr_distinct);
		kvp_trace_free(&trace);
	}
}
END_TEST

TCase *kvp_trace_files_case(void)
{
	TCase *tcase = tcase_create("trace-files");

	tcase_add_loop_test(tcase, test_spellings_of_a_mooncake_trace_read_alike, 0,
			    ARRAY_SIZE(with_ids));
	tcase_add_loop_test(tcase, test_spellings_of_an_azure_trace_read_alike, 0,
			    ARRAY_SIZE(without_ids));
	tcase_add_loop_test(tcase, test_wide_encodings_read_alike, 0, 8);
	tcase_add_loop_test(tcase, test_refusal_names_the_line_and_the_cause, 0,
			    ARRAY_SIZE(refusals));
	tcase_add_test(tcase, test_what_is_no_file_is_named);
	tcase_add_loop_test(tcase, test_a_choice_that_was_made_is_noted, 0, ARRAY_SIZE(remarkable));
	tcase_add_test(tcase, test_columns_that_are_not_read_are_mentioned);
	tcase_add_test(tcase, test_block_size_decides_what_is_partial);
	tcase_add_test(tcase, test_standard_input_may_be_a_pipe);
	tcase_add_test(tcase, test_json_cut_anywhere_is_refused_or_whole_requests);
	tcase_add_test(tcase, test_damaged_samples_give_a_sound_trace_or_a_message);
	return tcase;
}
