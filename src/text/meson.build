text_sources = files(
  'built_in.c',
  'chat.c',
  'conversation.c',
  'encoder.c',
  'fields.c',
  'file_kind.c',
  'layout.c',
  'plain_text.c',
  'records.c',
  'samples.c',
)
foreach name : ['calibration', 'evaluation']
  text_sources += custom_target(
    name + '_text',
    input: 'corpus' / name + '.jsonl',
    output: name + '_text.c',
    command: [find_program('embed.sh'), name, '@INPUT@'],
    capture: true,
  )
endforeach
