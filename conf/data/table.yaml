# Your own table: data.path=FILE data.label=COLUMN
defaults:
  - _files
  - _self_

_target_: afnlab.data.datamodule.TableData
name: table
columns: []  # the names, in order, for a file without a header
