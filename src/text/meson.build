text_sources = files(
  'conversation.c',
  'encoder.c',
  'fields.c',
  'layout.c',
  'markup.c',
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
