from afnlab.data.readers.formats import read_files


def read_frames(path, layout):
    return [chunk.frame for chunk in read_files(path, layout, every_row=False)]
