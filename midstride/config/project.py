from midstride.config.usercode.project import Project, Use, find_project, references
from midstride.config.usercode.syntax import import_time_tree as essence
from midstride.config.usercode.upload import upload_for as pack
from midstride.config.usercode.watching import watching_files

__all__ = ["Project", "Use", "essence", "find_project", "pack", "references", "watching_files"]
