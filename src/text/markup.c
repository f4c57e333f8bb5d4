#include "src/text/markup.h"

#define CHATML_TURN "<|im_start|>@\n", "<|im_end|>\n"
#define LLAMA3_TURN "<|start_header_id|>@<|end_header_id|>\n\n", "<|eot_id|>"
#define GRANITE_TURN "<|start_of_role|>@<|end_of_role|>", "<|end_of_text|>\n"
#define THINK_TAGS .reasoning = { "<think>\n", "\n</think>\n\n" }
#define JSON_CALLS \
    .calls = { "", "" }, .call = { "{\"name\": \"@\", \"arguments\": ", "}" }, .call_gap = "\n"

/* Fine-tunes keep the tokens of their base model, so those that bases have come last. */
static const struct markup markups[] = {
    {
        /* DeepSeek */
        .opener = "<｜User｜>",
        .start = "<｜begin▁of▁sentence｜>",
        .system = { "", "" },
        .assistant = { "<｜Assistant｜>", "<｜end▁of▁sentence｜>" },
        .other = { "<｜User｜>", "" },
        THINK_TAGS,
        .calls = { "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>" },
        .call = { "<｜tool▁call▁begin｜>@<｜tool▁sep｜>", "<｜tool▁call▁end｜>" },
        .result = { "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>" },
        .call_gap = "",
    },
    {
        /* SmolVLM */
        .opener = "<|im_start|>",
        .other_token = "<end_of_utterance>",
        .start = "<|im_start|>",
        .system = { "System: ", "<end_of_utterance>\n" },
        .assistant = { "Assistant: ", "<end_of_utterance>\n" },
        .other = { "User: ", "<end_of_utterance>\n" },
        THINK_TAGS,
        JSON_CALLS,
        .result = { "Tool: ", "<end_of_utterance>\n" },
    },
    {
        /* ChatML */
        .opener = "<|im_start|>",
        .start = "",
        .system = { CHATML_TURN },
        .assistant = { CHATML_TURN },
        .other = { CHATML_TURN },
        THINK_TAGS,
        .calls = { "", "" },
        .call = { "<tool_call>\n{\"name\": \"@\", \"arguments\": ", "}\n</tool_call>" },
        .result = { "<|im_start|>user\n<tool_response>\n", "\n</tool_response><|im_end|>\n" },
        .call_gap = "\n",
    },
    {
        /* Kimi, which has Llama 3's tokens too */
        .opener = "<|im_system|>",
        .other_token = "<|im_middle|>",
        .start = "",
        .system = { "<|im_system|>system<|im_middle|>", "<|im_end|>" },
        .assistant = { "<|im_assistant|>assistant<|im_middle|>", "<|im_end|>" },
        .other = { "<|im_user|>user<|im_middle|>", "<|im_end|>" },
        .reasoning = { "<think>", "</think>" },
        .calls = { "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>" },
        .call = { "<|tool_call_begin|>functions.@:0<|tool_call_argument_begin|>",
                  "<|tool_call_end|>" },
        .result = { "<|im_system|>tool<|im_middle|>", "<|im_end|>" },
        .call_gap = "",
    },
    {
        /* Llama 3 */
        .opener = "<|start_header_id|>",
        .start = "<|begin_of_text|>",
        .system = { LLAMA3_TURN },
        .assistant = { LLAMA3_TURN },
        .other = { LLAMA3_TURN },
        THINK_TAGS,
        .calls = { "", "" },
        .call = { "{\"name\": \"@\", \"parameters\": ", "}" },
        .result = { "<|start_header_id|>ipython<|end_header_id|>\n\n", "<|eot_id|>" },
        .call_gap = "\n",
    },
    {
        /* Granite */
        .opener = "<|start_of_role|>",
        .start = "",
        .system = { GRANITE_TURN },
        .assistant = { GRANITE_TURN },
        .other = { GRANITE_TURN },
        THINK_TAGS,
        JSON_CALLS,
        .result = { GRANITE_TURN },
    },
    {
        /* GLM-4.7-Flash and GLM-5. GLM-4.5 keeps its plain lines, since stored runs and statistics
         * are identified by their ids. */
        .opener = "[gMASK]",
        .other_token = "</think>",
        .except_for = "glm4_moe",
        .start = "[gMASK]<sop>",
        .system = { "<|system|>", "" },
        .assistant = { "<|assistant|>", "" },
        .other = { "<|user|>", "" },
        .reasoning = { "<think>", "</think>" },
        .no_reasoning = "</think>",
        JSON_CALLS,
        .result = { "<|observation|><tool_response>", "</tool_response>" },
    },
    {
        /* MiniMax-M2 */
        .opener = "]~!b[",
        .start = "]~!b[",
        .system = { "]~b]system\n", "[e~[\n" },
        .assistant = { "]~b]ai\n", "[e~[\n" },
        .other = { "]~b]user\n", "[e~[\n" },
        THINK_TAGS,
        JSON_CALLS,
        .result = { "]~b]tool\n<response>", "</response>[e~[\n" },
    },
    {
        /* gpt-oss */
        .opener = "<|start|>",
        .other_token = "<|channel|>",
        .start = "",
        .system = { "<|start|>developer<|message|># Instructions\n\n", "\n\n<|end|>" },
        .assistant = { "<|start|>assistant<|channel|>", "<|end|>" },
        .other = { "<|start|>user<|message|>", "<|end|>" },
        .reasoning = { "analysis<|message|>",
                       "<|end|><|start|>assistant<|channel|>final<|message|>" },
        .no_reasoning = "final<|message|>",
        JSON_CALLS,
        .result = { "<|start|>functions to=assistant<|channel|>commentary<|message|>", "<|end|>" },
    },
    {
        /* Gemma 4 */
        .opener = "<|turn>",
        .other_token = "<bos>",
        .start = "<bos>",
        .needs_start = true,
        .system = { "<|turn>system\n", "<turn|>\n" },
        .assistant = { "<|turn>model\n", "<turn|>\n" },
        .other = { "<|turn>user\n", "<turn|>\n" },
        .reasoning = { "<|channel>thought\n", "\n<channel|>" },
        JSON_CALLS,
        .result = { "<|tool_response>", "<tool_response|>" },
    },
    {
        /* Gemma 3 */
        .opener = "<start_of_turn>",
        .other_token = "<bos>",
        .start = "<bos>",
        .needs_start = true,
        .system = { "<start_of_turn>user\n", "\n\n" },
        .has_system_in_user_turn = true,
        .assistant = { "<start_of_turn>model\n", "<end_of_turn>\n" },
        .other = { "<start_of_turn>user\n", "<end_of_turn>\n" },
        THINK_TAGS,
        JSON_CALLS,
        .result = { "<start_of_turn>user\n", "<end_of_turn>\n" },
    },
    {
        .start = "",
        .system = { "", "\n" },
        .assistant = { "", "\n" },
        .other = { "", "\n" },
        THINK_TAGS,
        JSON_CALLS,
        .result = { "", "\n" },
    },
};

static bool lacks(const struct tokenizer *tokenizer, const char *token)
{
    return token && tokenizer_added_id(tokenizer, token) == NO_TOKEN;
}

const struct markup *markup_for(const struct tokenizer *tokenizer, const char *model_type)
{
    const struct markup *markup = markups;

    while (lacks(tokenizer, markup->opener) || lacks(tokenizer, markup->other_token) ||
           (markup->except_for && text_is(model_type, markup->except_for)))
        markup++;
    return markup;
}
