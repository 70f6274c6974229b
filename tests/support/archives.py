"""Construction of ZIP archives and workbooks in memory."""

import io
import zipfile

import xlsxwriter


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def encode_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(output := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


def encode_workbook(rows_by_sheet):
    with xlsxwriter.Workbook(output := io.BytesIO(), {"in_memory": True}) as workbook:
        for name, rows in rows_by_sheet.items():
            sheet = workbook.add_worksheet(name)
            for row_index, cells in enumerate(rows):
                sheet.write_row(row_index, 0, cells)
    return output.getvalue()
